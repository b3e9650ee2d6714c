"""Move a model's scales, biases and gains onto 16-bit values, which a file then stores as such."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quantize_tool.fitting.biases import shifts_of
from quantize_tool.graph.model import QuantizedModel, state_of
from quantize_tool.graph.walk import weight_sources
from quantize_tool.lowering.epilogue import folded_affines

#: Whether the values of a name may change by so much.
Consent = Callable[[str, Tensor], bool]
#: A row with less gain has no say in its bias.
_LEAST_GAIN = 1e-12


def _always(name: str, change: Tensor) -> bool:
    return True


@dataclass(frozen=True)
class Halving:
    #: For a parameter that is no layer's weight or bias.
    allows_parameter: Consent = _always
    #: For a layer's own output.
    allows_bias: Consent = _always

    @torch.no_grad()
    def apply(self, model: QuantizedModel, names: Collection[str]) -> None:
        """These layers' scales and biases are rounded as a file has them, with BatchNorm folded."""
        quantization, state, shifts = model.quantization, state_of(model), shifts_of(model)
        fixed = weight_sources(model, quantization.plan)
        fixed |= {shift.tensor for shift in shifts.values()}
        for name, tensor in state.items():
            if (
                name not in fixed
                and isinstance(tensor, nn.Parameter)
                and tensor.is_floating_point()
            ):
                change = tensor.half().to(tensor.dtype) - tensor
                if change.isfinite().all() and self.allows_parameter(name, change.cpu()):
                    tensor.copy_(tensor.half())
        affines = folded_affines(model)
        for name in names:
            log_scale = quantization.weight_quantizer(name).log_scale[:, 0]
            gain = affines[name].gain if name in affines else torch.ones(len(log_scale))
            scale = log_scale.cpu().double().exp() * gain
            log_scale += (scale.bfloat16() / scale).log().nan_to_num(0, 0, 0).to(log_scale)
            if name in shifts and name in affines:
                bias = affines[name].bias
                change = ((bias.half() - bias) / gain).where(gain.abs() > _LEAST_GAIN, 0).float()
                if change.isfinite().all() and self.allows_bias(name, change):
                    state[shifts[name].tensor].add_(change.to(log_scale), alpha=shifts[name].sign)
