"""Fuse a residual sum or a curved activation between two roundings into the layer before it."""

from dataclasses import replace

import onnx_ir as ir

from quantize_tool.formats.layers import Activation, PackedLayer
from quantize_tool.formats.levels import DequantizeStep, Quantizer, QuantizeStep
from quantize_tool.lowering.layer_graph import LayerGraph, constant_of, inputs_of
from quantize_tool.lowering.passes.fusion import activation_after


def fuse_byte_sums(graph: LayerGraph) -> None:
    for node, layer in graph.steps(PackedLayer):
        is_bare = layer.activation == "none" and not layer.pooling and not layer.has_residual
        if not is_bare or layer.output is None or layer.output.kind != "uint8":
            continue
        dequantize = graph.sole_reader(node.outputs[0])
        if dequantize is None or not isinstance(graph.step(dequantize), DequantizeStep):
            continue
        total, operands = dequantize.outputs[0], inputs_of(node)
        fused = replace(
            layer, sum_scale=float(layer.output.array), sum_zero_point=layer.output.zero_point
        )
        if (add := graph.only_reader(total, "Add")) and (found := _bytes_added(graph, add, total)):
            activation, result = _past_relu(graph, add.outputs[0])
            operands.append(found[0])
            fused = replace(
                fused,
                has_residual=True,
                residual_scale=float(found[1].array),
                residual_zero_point=found[1].zero_point,
            )
        elif curved := _curved(graph, total):
            activation, result = curved
        else:
            continue
        quantize = graph.sole_reader(result)
        if quantize and isinstance(step := graph.step(quantize), QuantizeStep):
            fused, given = (
                replace(fused, activation=activation, output=step.quantizer),
                quantize.outputs[0],
            )
            graph.redirect(given, graph.add(quantize, fused, operands, graph.edge(given))[0])
            graph.remove_unused()


def _bytes_added(
    graph: LayerGraph, add: ir.Node, total: ir.Value
) -> tuple[ir.Value, Quantizer] | None:
    (other,) = (value for value in inputs_of(add) if value is not total)
    source = other.producer()
    if source is None or not isinstance(step := graph.step(source), DequantizeStep):
        return None
    is_alike = other.shape is not None and other.shape == total.shape
    return (inputs_of(source)[0], step.quantizer) if is_alike else None


def _past_relu(graph: LayerGraph, y: ir.Value) -> tuple[Activation, ir.Value]:
    if relu := graph.only_reader(y, "Relu"):
        return "relu", relu.outputs[0]
    clip = graph.only_reader(y, "Clip")
    if clip and [constant_of(bound) for bound in inputs_of(clip)[1:]] == [0, 6]:
        return "relu6", clip.outputs[0]
    return "none", y


def _curved(graph: LayerGraph, y: ir.Value) -> tuple[Activation, ir.Value] | None:
    gelu = graph.only_reader(y, "Gelu")
    if gelu and gelu.attributes.get_string("approximate", "none") == "none":
        return "gelu", gelu.outputs[0]
    found = activation_after(graph, y)
    return (found[0], found[1][-1].outputs[0]) if found else None
