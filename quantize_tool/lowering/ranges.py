"""The range of each integer convolution's output, which other runtimes' int8 kernels round to."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, fx

from quantize_tool.capture.signature import Feed
from quantize_tool.graph.conversion import on_cpu
from quantize_tool.graph.kept_ranges import Ranges
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.walk import Walk
from quantize_tool.lowering.freezing import Freezer

#: How many rows of real data to measure on.
RANGE_ROWS = 64
#: Fewer rows miss the peaks, so their range is widened, by up to this share for a single row.
_HEADROOM = 0.5


class _Sum(NamedTuple):
    """A layer's biased sum, and what is added to it if a ReLU comes next."""

    name: str
    node: fx.Node
    partner: fx.Node | None


def has_integer_convolutions(model: QuantizedModel) -> bool:
    quantization = model.quantization
    sites = quantization.sites
    return not quantization.on_bytes and any(
        config.has_integer_inputs and sites[name].kind == "conv" and not sites[name].is_last
        for name, config in quantization.plan.items()
    )


@torch.no_grad()
def measure_ranges(model: QuantizedModel, feeds: Iterable[Feed]) -> Ranges:
    """Over `feeds`, which are not read if the model has no convolution with integer inputs."""
    if not has_integer_convolutions(model):
        return {}
    interface, rows = model.quantization.interface, 0
    ranges: Ranges = {}
    with on_cpu(model) as model:
        watched = _sums(model)
        for feed in feeds:
            rows += interface.rows_in(feed)
            types = {spec.name: getattr(torch, spec.dtype) for spec in interface.inputs}
            walk = Walk(model, {n: feed[n].to("cpu", t, copy=True) for n, t in types.items()})
            for node in walk:
                for layer in watched.get(node, ()):
                    if (value := _values_that_matter(walk, node, layer)).numel():
                        low, high = map(float, value.nan_to_num(0, 0, 0).aminmax())
                        least, most = ranges.get(layer.name, (0.0, 0.0))
                        ranges[layer.name] = (min(least, low), max(most, high))
    factor = 1 + _HEADROOM / max(rows, 1) ** 0.5 * (rows < RANGE_ROWS)
    return {name: (factor * low, factor * high) for name, (low, high) in ranges.items()}


def _values_that_matter(walk: Walk, node: fx.Node, layer: _Sum) -> Tensor:
    if layer.partner is None:
        value: Tensor = walk.result(node)
        return value
    # A ReLU follows the addition, so any sum below minus the partner gives the same zero.
    value, partner = walk.value((layer.node, layer.partner))
    return torch.maximum(value, partner.neg().clamp_(max=0))


def _sums(model: QuantizedModel) -> dict[fx.Node, list[_Sum]]:
    """The sums to measure, by the node at which to do so. A last layer's is never rounded."""
    freezer, quantization = Freezer(model), model.quantization
    calls = {call.name: call for call in quantization.eval_graph.calls}
    names: dict[fx.Node, str] = {}
    partners: dict[fx.Node, fx.Node] = {}
    for last, fused in freezer.fused.items():
        layer = freezer.layers[fused.number]
        call, node = calls[layer.name], calls[layer.name].node
        while node is not last:
            following = next(iter(node.users))
            is_activation = following is last and layer.activation != "none"
            if is_activation or fused.residual in following.all_input_nodes:
                break
            node = following
        if fused.residual and layer.activation in ("relu", "relu6"):
            partners |= {node: fused.residual, fused.residual: node}
        is_integer = layer.kind.startswith("Conv") and layer.input_kind in ("int8", "int6")
        if is_integer and not quantization.sites[call.site].is_last:
            names[node] = layer.name
    found: dict[fx.Node, list[_Sum]] = {}
    for node, name in names.items():
        partner = partners.get(node) if len(node.users) == 1 else None
        place = next(iter(node.users)) if partner else node
        found.setdefault(place, []).append(_Sum(name, node, partner))
    return found
