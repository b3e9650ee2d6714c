"""Keep integers between layers: move each quantizer up, into the layer that gives its input.

Quantizing commutes with a maximum and with concatenation, so no rounding is added or changed. A
value that something else reads too, such as a residual in float, is given in both forms.
"""

from dataclasses import replace

import onnx_ir as ir

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import MaxPool, QuantizeStep
from quantize_tool.lowering.layer_graph import LayerGraph, as_levels, inputs_of


def keep_integers(graph: LayerGraph) -> None:
    _share_quantizers(graph)
    pending = [node for node, _ in graph.steps(QuantizeStep)]
    while pending:
        pending = [node for quantize in pending for node in _move_up(graph, quantize)]
    _drop_idle_factors(graph)


def _drop_idle_factors(graph: LayerGraph) -> None:
    """A layer that no rounding has moved into gives floats, and keeps its bias in float too."""
    for node, layer in graph.steps(PackedLayer):
        if layer.takes_levels and layer.factors and layer.output is None:
            y = node.outputs[0]
            in_float = replace(layer, factors=())
            graph.redirect(y, graph.add(node, in_float, inputs_of(node), graph.edge(y))[0])
            graph.remove(node)


def _share_quantizers(graph: LayerGraph) -> None:
    """Thresholds are left out: training moves them apart, and a file's size must not follow."""
    first: dict[tuple[ir.Value | None, str, int, float], ir.Value] = {}
    for node, step in graph.steps(QuantizeStep):
        quantizer, levels = step.quantizer, node.outputs[0]
        if quantizer.rule != "compared":
            key = node.inputs[0], quantizer.kind, quantizer.zero_point, float(quantizer.array)
            if first.setdefault(key, levels) is not levels:
                graph.redirect(levels, first[key])
                graph.remove(node)


def _can_round(layer: PackedLayer) -> bool:
    """Whether a layer on bytes is one int8 kernel, once its result is rounded."""
    is_plain = layer.activation in ("none", "relu", "relu6") and not layer.has_residual
    return is_plain and bool(layer.factors)


def _move_up(graph: LayerGraph, node: ir.Node) -> list[ir.Node]:
    """Move one QuantizeStep node past its source, if it can. Return those that take its place."""
    quantize, (x,), levels = graph.step(node), inputs_of(node), node.outputs[0]
    assert isinstance(quantize, QuantizeStep)
    source, is_alone = x.producer(), graph.readers(x) == [node]
    if source is None or quantize.from_channels_first:
        return []
    step, quantizer, moved = graph.step(source), quantize.quantizer, []
    if isinstance(step, PackedLayer) and step.is_on_bytes and not (is_alone and _can_round(step)):
        return []
    if isinstance(step, PackedLayer) and step.output is None:
        fused = replace(step, output=quantizer, gives_floats=not is_alone)
        edges = [graph.edge(x)] * fused.gives_floats + [graph.edge(levels)]
        *floats, result = graph.add(source, fused, inputs_of(source), *edges)
        if floats:
            graph.redirect(x, floats[0])
    elif is_alone and (
        isinstance(step, MaxPool) or (source.op_type == "Concat" and quantizer.rule != "compared")
    ):
        moved = [
            graph.add(source, quantize, [part], as_levels(graph.edge(part), quantizer))[0]
            for part in inputs_of(source)
        ]
        on_levels = replace(step, on_levels=True) if isinstance(step, MaxPool) else source
        (result,) = graph.add(source, on_levels, moved, graph.edge(levels))
    else:
        return []
    graph.redirect(levels, result)
    graph.remove(node, source)
    return [producer for value in moved if (producer := value.producer())]
