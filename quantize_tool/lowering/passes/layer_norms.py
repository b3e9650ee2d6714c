"""Make each plain LayerNormalization a step of ours, which the kernel library runs faster."""

import onnx_ir as ir

from quantize_tool.formats.transformer import LayerNorm
from quantize_tool.lowering.layer_graph import LayerGraph, inputs_of, made_by


def take_layer_norms(graph: LayerGraph) -> None:
    for node in graph.nodes:
        y, inputs = node.outputs[0], inputs_of(node)
        if not made_by(y, "LayerNormalization") or (len(inputs), len(node.outputs)) != (3, 1):
            continue
        if y.dtype != ir.DataType.FLOAT or node.attributes.get_int("axis", -1) != -1:
            continue
        if y.shape and all(value.shape == [y.shape[-1]] for value in inputs[1:]):
            step = LayerNorm(node.attributes.get_float("epsilon", 1e-5))
            graph.redirect(y, graph.add(node, step, inputs, graph.edge(y))[0])
            graph.remove(node)
