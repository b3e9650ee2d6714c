"""Fuse SiLU, hardswish and max pooling into the layers that take levels."""

from dataclasses import replace

import onnx_ir as ir

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import MaxPool
from quantize_tool.lowering.layer_graph import LayerGraph, inputs_of


def fuse_endings(graph: LayerGraph) -> None:
    for node, layer in graph.steps(PackedLayer):
        if layer.takes_levels and (found := _ending(graph, node.outputs[0], layer)):
            fused, nodes = found
            result = nodes[-1].outputs[0]
            graph.redirect(result, graph.add(node, fused, inputs_of(node), graph.edge(result))[0])
            graph.remove(node, *nodes)


def _ending(
    graph: LayerGraph, y: ir.Value, layer: PackedLayer
) -> tuple[PackedLayer, list[ir.Node]] | None:
    """The layer with an ending, and the nodes of that ending, which alone read `y`."""
    nodes = sorted(
        filter(None, readers := graph.readers(y)), key=lambda node: node.op_type == "Mul"
    )
    if None in readers:
        return None
    if len(nodes) == 1 and isinstance(step := graph.step(nodes[0]), MaxPool):
        can_pool = not layer.has_residual and layer.activation != "gelu"
        return (replace(layer, pooling=step.pooling), nodes) if can_pool else None
    operators = [node.op_type for node in nodes]
    if layer.activation == "none" and operators == ["HardSwish"]:
        return replace(layer, activation="hardswish"), nodes
    if layer.activation == "none" and operators == ["Sigmoid", "Mul"]:
        is_silu = graph.readers(nodes[0].outputs[0]) == nodes[1:]
        return (replace(layer, activation="silu"), nodes) if is_silu else None
    return None
