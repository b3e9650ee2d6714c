"""Adam with a rate in each parameter's own unit, and its schedule."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import bias_argument
from quantize_tool.capture.signature import Feed
from quantize_tool.graph.model import QuantizedModel, state_of
from quantize_tool.graph.plan import coded_sites
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import Walk, weight_sources
from quantize_tool.schemes.pruning import pruned_mask

_WARM_UP = 0.05
_BETAS, _EPSILON = (0.9, 0.99), 1e-12
#: Activation thresholds and scales have far to go.
_THRESHOLD_FACTOR = 4.0
#: A ternary step is about this many times its row's root mean square.
_STEP_PER_MAGNITUDE = 1.25


def typical_magnitude(model: QuantizedModel) -> float:
    """The root mean square of the median layer's weights, to which a learning rate refers."""
    state, sites = state_of(model), model.quantization.sites
    weights = (state[sites[name].parameter] for name in model.quantization.plan)
    return statistics.median(max(float(_magnitude(weight)), 1e-6) for weight in weights)


def _magnitude(tensor: Tensor) -> Tensor:
    return tensor.detach().float().square().mean().sqrt()


@torch.no_grad()
def parameter_units(model: QuantizedModel, feed: Feed) -> dict[str, Tensor]:
    """`unit/NAME`: the size of a large change in each parameter. `bound/NAME`: a latent's limit.

    A code flips when its latent weight has moved by about a step, and a bias matters when it has
    moved by the size of its layer's output, whatever the scale of either.
    """
    quantization, parameters = model.quantization, dict(model.named_parameters())
    output_sizes, found = _output_sizes(model, feed), {}
    for name, parameter in parameters.items():
        unit = output_sizes.get(name, _magnitude(parameter)).nan_to_num(0, 0, 0)
        if name.startswith("quantization."):
            unit = torch.full_like(unit, _THRESHOLD_FACTOR if ".inputs." in name else 1)
        found[f"unit/{name}"] = unit if unit > 0 else torch.full_like(unit, 0.1)
    for name in quantization.quantized_sites:
        site, quantizer = quantization.sites[name], quantization.weight_quantizer(name)
        if quantizer.tracking or site.computed or site.parameter not in parameters:
            continue
        rows, levels = site.as_rows(parameters[site.parameter]), quantizer.codec.levels
        step = torch.add(*quantizer.scales()).expand(len(rows), 1) / 2
        bound = rows.abs().amax(1, keepdim=True).maximum(step * (levels[-1] + levels.step / 2))
        shape = [size if axis == site.channel_axis else 1 for axis, size in enumerate(site.shape)]
        unit = step * levels.step / _STEP_PER_MAGNITUDE
        found[f"unit/{site.parameter}"] = unit.reshape(shape)
        found[f"bound/{site.parameter}"] = bound.reshape(shape)
    return found


def _output_sizes(model: QuantizedModel, feed: Feed) -> dict[str, Tensor]:
    """For each bias, the root mean square of the values that it is added to."""
    trace, found = model.quantization.eval_graph.trace, {}
    names = trace.state_nodes
    walk = Walk(model, Runner(model).prepare(feed))
    for node in walk:
        bias = bias_argument(node)
        if isinstance(bias, fx.Node) and bias in names and isinstance(walk.result(node), Tensor):
            found[names[bias]] = _magnitude(walk.result(node))
    return found


class UnitAdam(torch.optim.Optimizer):
    """Adam whose step is in `parameter_units`: PyTorch's has no rate for each row of a weight.

    After each step, latent weights are back within their bounds and pruned ones at zero.
    """

    def __init__(
        self,
        model: QuantizedModel,
        units: Mapping[str, Tensor],
        weight_rate: float,
        other_rate: float,
    ) -> None:
        sites = model.quantization.sites
        weights = {sites[name].parameter for name in model.quantization.plan}
        quantization = model.quantization
        # Integer kernels rely on the ratio of TTQ's two scales; each row's gain still learns.
        held = {
            id(parameter)
            for name in quantization.quantized_sites
            if quantization.plan[name].has_integer_inputs
            for key, parameter in quantization.weight_quantizer(name).named_parameters()
            if key in ("log_positive", "log_negative")
        }
        # The file's size rests on these codes.
        state = state_of(model)
        held |= {id(state[name]) for name in weight_sources(model, coded_sites(quantization.plan))}
        groups = [
            {
                "params": [parameter],
                "peak": weight_rate if name in weights else other_rate,
                "lr": 0.0,
                "unit": units[f"unit/{name}"].to(parameter),
                "bound": units[f"bound/{name}"].to(parameter) if f"bound/{name}" in units else None,
                "pruned": pruned_mask(parameter.detach()) if name in weights else None,
            }
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and id(parameter) not in held
        ]
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            (parameter,) = group["params"]
            gradient, state = parameter.grad, self.state[parameter]
            if gradient is None:
                continue
            gradient = gradient.to_dense()
            if not state:
                mean, square = torch.zeros_like(parameter), torch.zeros_like(parameter)
                state.update(step=torch.zeros(()), mean=mean, square=square)
            count = int(state["step"].add_(1))
            state["mean"].lerp_(gradient, 1 - _BETAS[0])
            state["square"].mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
            rate = group["lr"] * math.sqrt(1 - _BETAS[1] ** count) / (1 - _BETAS[0] ** count)
            scale = state["square"].sqrt().div_(group["unit"]).add_(_EPSILON / group["unit"] ** 2)
            parameter.addcdiv_(state["mean"], scale, value=-rate)
            if group["bound"] is not None:
                parameter.clamp_(-group["bound"], group["bound"])
            if group["pruned"] is not None:
                parameter.masked_fill_(group["pruned"], 0)

    def set_progress(self, done: float) -> None:
        """A short warm-up, then a cosine down to zero as `done` reaches 1."""
        factor = min(done / _WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2
        for group in self.param_groups:
            group["lr"] = group["peak"] * factor

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{index}.{key}": value
            for index, group in enumerate(self.param_groups)
            for key, value in self.state[group["params"][0]].items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for name, value in tensors.items():
            index, key = name.split(".")
            (parameter,) = self.param_groups[int(index)]["params"]
            self.state[parameter][key] = value.to("cpu" if key == "step" else parameter.device)
