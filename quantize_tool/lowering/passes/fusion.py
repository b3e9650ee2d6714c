"""Fuse SiLU, hardswish and max pooling into the layers that take levels."""

from dataclasses import replace

import onnx_ir as ir

from quantize_tool.formats.layers import Activation, PackedLayer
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
    node = graph.sole_reader(y)
    if node and isinstance(step := graph.step(node), MaxPool):
        can_pool = not layer.has_residual and layer.activation != "gelu"
        return (replace(layer, pooling=step.pooling), [node]) if can_pool else None
    if layer.activation == "none" and (found := activation_after(graph, y)):
        return replace(layer, activation=found[0]), found[1]
    return None


def activation_after(graph: LayerGraph, y: ir.Value) -> tuple[Activation, list[ir.Node]] | None:
    """The SiLU or hardswish that alone reads `y`, and its nodes."""
    if None in (readers := graph.readers(y)):
        return None
    nodes = sorted(filter(None, readers), key=lambda node: node.op_type == "Mul")
    operators = [node.op_type for node in nodes]
    if operators == ["Sigmoid", "Mul"] and graph.readers(nodes[0].outputs[0]) == nodes[1:]:
        return "silu", nodes
    return ("hardswish", nodes) if operators == ["HardSwish"] else None
