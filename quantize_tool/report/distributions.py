"""Each layer's latent weights as a histogram, with what quantization does to them."""

from dataclasses import dataclass

import torch

from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.walk import latent_weights

BINS = 60
#: The histogram spans this many root mean squares either way; the end bins hold the rest.
REACH = 3.0
_MOST_VALUES = 1 << 20


@dataclass(frozen=True)
class Distribution:
    """Weights are in units of their channel's root mean square, so channels can share a plot."""

    counts: tuple[int, ...]
    #: The median channel's edges between codes, in the same unit.
    thresholds: tuple[float, ...]
    #: The norm of (quantized - latent weights) over the norm of the latent weights.
    error: float


@torch.no_grad()
def distributions(model: QuantizedModel) -> dict[str, Distribution]:
    found = {}
    for name, weight in latent_weights(model):
        quantizer = model.quantization.weight_quantizer(name)
        error = float(quantizer(weight).sub_(weight).norm() / weight.norm().clamp(min=1e-30))
        unit = (weight.norm(dim=1, keepdim=True) / weight.shape[1] ** 0.5).clamp(min=1e-30)
        every = -(-weight.numel() // _MOST_VALUES)
        relative = (weight[::every] / unit[::every]).clamp_(-REACH, REACH)
        counts = torch.histc(relative.cpu(), BINS, -REACH, REACH)
        edge = float((quantizer.threshold / unit).median())
        edges = {"ternary": (-edge, edge), "binary": (0.0,)}.get(quantizer.encoding, ())
        found[name] = Distribution(tuple(int(count) for count in counts), edges, error)
    return found
