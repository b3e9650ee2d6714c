"""Adam, with a rate for each kind of parameter, and its schedule."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from quantize_tool.graph.model import QuantizedModel, device_of, state_of

_WARM_UP = 0.05
#: Activation thresholds and scales are in units near 1, and have far to go.
_THRESHOLD_FACTOR = 4.0


def weight_magnitudes(model: QuantizedModel) -> dict[str, float]:
    """The root mean square of each layer's weights, by parameter name."""
    state, sites = state_of(model), model.quantization.capture.sites
    names = [sites[name].parameter for name in model.quantization.plan]
    return {name: max(float(state[name].detach().square().mean().sqrt()), 1e-6) for name in names}


def typical_magnitude(model: QuantizedModel) -> float:
    return statistics.median(weight_magnitudes(model).values())


def make_optimizer(
    model: QuantizedModel, rate: float, magnitudes: dict[str, float]
) -> torch.optim.Optimizer:
    """`rate` is for a layer of typical magnitude; the others move by the same share of theirs.

    A code flips when its latent weight has moved by about the layer's scale, whatever that is.
    """
    quantization = model.quantization
    typical = statistics.median(magnitudes.values())
    low_bit = {
        quantization.capture.sites[name].parameter
        for name in quantization.quantized_sites
        if quantization.weight_quantizer(name).encoding != "int8"
    }
    groups: dict[float, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        factor = min(max(magnitudes[name] / typical, 0.1), 10) if name in low_bit else 1.0
        if name.startswith("quantization.inputs"):
            factor = _THRESHOLD_FACTOR
        if parameter.requires_grad:
            groups.setdefault(factor, []).append(parameter)
    return torch.optim.Adam(
        [
            {"params": found, "lr": rate * factor, "peak": rate * factor}
            for factor, found in groups.items()
        ],
        betas=(0.9, 0.99),
        fused=device_of(model).type in ("cpu", "cuda"),
    )


def set_rate(optimizer: torch.optim.Optimizer, done: float) -> None:
    """A short warm-up, then a cosine down to zero as `done` reaches 1."""
    factor = min(done / _WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * factor


def optimizer_tensors(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    state = optimizer.state_dict()["state"]
    return {
        f"{index}.{key}": value for index, entry in state.items() for key, value in entry.items()
    }


def restore_optimizer(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    state: dict[int, dict[str, Any]] = {}
    for name, value in tensors.items():
        index, key = name.split(".")
        state.setdefault(int(index), {})[key] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
