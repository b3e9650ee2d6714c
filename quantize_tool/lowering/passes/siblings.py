"""Merge a decoder's Linear layers that read one input: query, key and value, or a gate's two.

One token's product is so short that starting it, and sharing it among threads, is much of its time.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from typing import Any

import onnx_ir as ir

from quantize_tool.formats.decoder import CachedAttention, Gate
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.lowering.layer_graph import LayerGraph, inputs_of
from quantize_tool.lowering.passes.fusion import activation_after
from quantize_tool.lowering.passes.projections import add_merged, can_merge


def merge_cached_projections(graph: LayerGraph) -> None:
    for node, attention in graph.steps(CachedAttention):
        inputs, starts = inputs_of(node), list(attention.starts)
        groups: dict[Any, dict[int, PackedLayer]] = defaultdict(dict)
        for place, operand in enumerate(inputs[: len(starts)]):
            if len(graph.readers(operand)) == 1 and (found := _sibling(graph, operand)):
                groups[found[0]][place] = found[1]
        for (x, *_), layers in groups.items():
            if len(layers) < 2:
                continue
            whole = add_merged(graph, node, x, list(layers.values()))
            firsts = accumulate((layer.weight_shape[0] for layer in layers.values()), initial=0)
            for place, first in zip(layers, firsts, strict=False):
                inputs[place], starts[place] = whole, starts[place] + first
        step, edges = replace(attention, starts=tuple(starts)), map(graph.edge, node.outputs)
        for old, new in zip(node.outputs, graph.add(node, step, inputs, *edges), strict=True):
            graph.redirect(old, new)
    graph.remove_unused()


def fuse_gates(graph: LayerGraph) -> None:
    for node, _ in graph.steps(PackedLayer):
        gate, found = _sibling(graph, node.outputs[0]), _gating(graph, node.outputs[0])
        product = found and graph.only_reader(found[1], "Mul")
        if not gate or not found or not product:
            continue
        (other,) = (value for value in inputs_of(product) if value is not found[1])
        up = _sibling(graph, other) if len(graph.readers(other)) == 1 else None
        if up and up[0] == gate[0] and up[1].weight_shape == gate[1].weight_shape:
            both, y = add_merged(graph, product, gate[0][0], [gate[1], up[1]]), product.outputs[0]
            graph.redirect(y, graph.add(product, found[0], [both], graph.edge(y))[0])
    graph.remove_unused()


def _gating(graph: LayerGraph, y: ir.Value) -> tuple[Gate, ir.Value] | None:
    """The activation that alone reads `y`, and its result."""
    if (found := activation_after(graph, y)) and found[0] == "silu":
        return Gate("silu"), found[1][-1].outputs[0]
    gelu = graph.only_reader(y, "Gelu")
    is_tanh = gelu is not None and gelu.attributes.get_string("approximate") == "tanh"
    return (Gate("gelutanh"), gelu.outputs[0]) if gelu and is_tanh else None


def _sibling(graph: LayerGraph, y: ir.Value) -> tuple[tuple[Any, ...], PackedLayer] | None:
    """The layer that gives `y`, after what it must share with another: first of all its input."""
    node = y.producer()
    if node is None or not isinstance(layer := graph.step(node), PackedLayer):
        return None
    if not can_merge(layer, ("int8", "float")):
        return None
    return (inputs_of(node)[0], layer.encoding, layer.input_kind), layer
