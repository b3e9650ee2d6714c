"""Merge the Linear layers that give one attention its query, key and value.

Their shared input is then quantized once, and attention reads its heads from the one result.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize_tool.formats.layers import PackedLayer, merged
from quantize_tool.formats.transformer import Attention
from quantize_tool.lowering.layer_graph import Edge, LayerGraph, Tap, inputs_of, made_by, sizes_of


def merge_projections(graph: LayerGraph) -> None:
    for node, attention in graph.steps(Attention):
        inputs, heads = inputs_of(node), list(attention.operands)
        groups: dict[tuple[Any, ...], dict[int, PackedLayer]] = defaultdict(dict)
        for place, operand in enumerate(heads):
            if operand.perm[1] == 2 and (found := _projection(graph, inputs[place])):
                layer, x = found
                groups[x, layer.encoding, layer.weight_shape, operand.end][place] = layer
        for (x, *_), layers in groups.items():
            if len(layers) < 2:
                continue
            whole = _add_as_heads(graph, node, x, list(layers.values()), inputs[min(layers)])
            for number, place in enumerate(layers):
                count, inputs[place] = heads[place].end, whole
                heads[place] = replace(heads[place], first=number * count, end=(number + 1) * count)
        result, step = node.outputs[0], replace(attention, operands=tuple(heads))
        graph.redirect(result, graph.add(node, step, inputs, graph.edge(result))[0])
    graph.remove_unused()


def _projection(graph: LayerGraph, operand: ir.Value) -> tuple[PackedLayer, ir.Value] | None:
    """The layer and its input, if only `operand` uses its result, and only to cut it into heads."""
    reshape = made_by(operand, "Reshape")
    if reshape is None:
        return None
    y = inputs_of(reshape)[0]
    node = y.producer()
    if node is None or not isinstance(layer := graph.step(node), PackedLayer):
        return None
    is_alone = len(graph.readers(y)) == len(graph.readers(operand)) == 1
    is_cut = list(y.shape or ())[:-1] == list(operand.shape or ())[:2]
    if can_merge(layer, ("int8",)) and is_alone and is_cut:
        return layer, inputs_of(node)[0]
    return None


def can_merge(layer: PackedLayer, input_kinds: Container[str]) -> bool:
    """Only `int8` and `float` inputs have no constants. Unequal scales would cost two products."""
    is_plain = (layer.kind, layer.activation, layer.has_residual) == ("Linear", "none", False)
    return is_plain and layer.input_kind in input_kinds and not layer.weight.has_two_scales


def add_merged(
    graph: LayerGraph, before: ir.Node, x: ir.Value, layers: list[PackedLayer]
) -> ir.Value:
    """Add the layers as one, and return its result."""
    for layer in (layer for layer in layers if layer.input_kind != "float"):
        (x,) = graph.add(before, Tap(layer.name), [x], graph.edge(x))
    whole = merged(layers)
    graph.example_shapes[whole.name] = graph.example_shapes[layers[0].name]
    shape = x.shape and ir.Shape([*sizes_of(x)[:-1], whole.weight_shape[0]])
    return graph.add(before, whole, [x], Edge(ir.DataType.FLOAT, shape))[0]


def _add_as_heads(
    graph: LayerGraph, before: ir.Node, x: ir.Value, layers: list[PackedLayer], like: ir.Value
) -> ir.Value:
    """Add the layers as one, and return its result cut into heads as `like` is."""
    assert like.shape is not None
    *rows, count, _ = like.shape
    y = add_merged(graph, before, x, layers)
    assert isinstance(count, int)
    sizes = [len(layers) * count, layers[0].weight_shape[0] // count]
    shape = graph.constant(ir.tensor(np.array([0, 0, *sizes], np.int64)))
    edge = Edge(like.dtype, ir.Shape([*rows, *sizes]))
    return graph.add(before, ir.node("Reshape", []), [y, shape], edge)[0]
