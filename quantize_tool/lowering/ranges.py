"""The range of each integer convolution's output, which other runtimes' int8 kernels round to."""

import copy
from collections.abc import Iterable

import torch
from torch import fx

from quantize_tool.capture.signature import Feed
from quantize_tool.graph.conversion import evaluating
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.walk import Walk
from quantize_tool.lowering.freezing import Freezer

#: By layer name, the least and the greatest value after BatchNorm, before residual and activation.
Ranges = dict[str, tuple[float, float]]
#: How many rows of real data to measure on.
RANGE_ROWS = 64
#: Fewer rows miss the peaks, so their range is widened, by up to this share for a single row.
_HEADROOM = 0.5


def has_integer_convolutions(model: QuantizedModel) -> bool:
    quantization = model.quantization
    sites = quantization.capture.sites
    return any(
        config.has_integer_inputs and sites[name].kind == "conv" and not sites[name].is_last
        for name, config in quantization.plan.items()
    )


@torch.no_grad()
def measure_ranges(model: QuantizedModel, feeds: Iterable[Feed]) -> Ranges:
    """Over `feeds`, which are not read if the model has no convolution with integer inputs."""
    if not has_integer_convolutions(model):
        return {}
    floats = (p for p in model.parameters() if p.is_floating_point())
    if any(p.device.type != "cpu" or p.dtype != torch.float32 for p in floats):
        model = copy.deepcopy(model).to("cpu", torch.float32)
    captured, rows = model.quantization.capture, 0
    ranges: Ranges = {}
    with evaluating(model):
        watched = _sums(model)
        for feed in feeds:
            rows += captured.rows_in(feed)
            types = {spec.name: getattr(torch, spec.dtype) for spec in captured.inputs}
            walk = Walk(model, {n: feed[n].to("cpu", t, copy=True) for n, t in types.items()})
            for node in walk:
                if node in watched and (value := walk.result(node)).numel():
                    low, high = map(float, value.nan_to_num(0, 0, 0).aminmax())
                    ranges = widest(ranges, {watched[node]: (low, high)})
    factor = 1 + _HEADROOM / max(rows, 1) ** 0.5 * (rows < RANGE_ROWS)
    return {name: (factor * low, factor * high) for name, (low, high) in ranges.items()}


def widest(first: Ranges, second: Ranges) -> Ranges:
    """Ranges that cover both, and zero."""
    covering = dict(first)
    for name, (low, high) in second.items():
        least, most = covering.get(name, (0.0, 0.0))
        covering[name] = (min(least, low), max(most, high))
    return covering


def _sums(model: QuantizedModel) -> dict[fx.Node, str]:
    """The node that gives each layer's biased sum. A last layer's is never rounded."""
    freezer, quantization = Freezer(model), model.quantization
    calls = {call.name: call for call in quantization.eval_graph.calls}
    found = {}
    for last, fused in freezer.fused.items():
        layer = freezer.layers[fused.number]
        call = calls[layer.name]
        is_integer = layer.kind.startswith("Conv") and layer.input_kind in ("int8", "int6")
        if not is_integer or quantization.capture.sites[call.site].is_last:
            continue
        node = call.node
        while node is not last:
            following = next(iter(node.users))
            is_activation = following is last and layer.activation != "none"
            if is_activation or fused.residual in following.all_input_nodes:
                break
            node = following
        found[node] = layer.name
    return found
