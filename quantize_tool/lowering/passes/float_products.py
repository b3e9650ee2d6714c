"""Keep onnxruntime from running a float step between two roundings in integers, where that errs."""

import numpy as np
import onnx_ir as ir

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import DequantizeStep, MaxPool, Rounding
from quantize_tool.lowering.layer_graph import LayerGraph, inputs_of

#: onnxruntime moves a rounding past these.
_MOVES = {"MaxPool", "Reshape", "Transpose", "Slice", "Squeeze", "Unsqueeze", "Identity"}
FLOAT_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


def guard_float_steps(graph: LayerGraph) -> None:
    """Put a maximum with minus infinity before each. With any step between, it stays in float."""
    for node in graph.nodes:
        if _is_at_risk(graph, node) and _is_rounded(graph, x := inputs_of(node)[0]):
            floor = graph.constant(ir.tensor(np.float32(-np.inf)))
            (same,) = graph.add(node, ir.node("Max", []), [x, floor], graph.edge(x))
            node.replace_input_with(0, same)


def _is_at_risk(graph: LayerGraph, node: ir.Node) -> bool:
    """onnxruntime would round a product's weights, or count a pool's overhang as padding.

    It aborts on moving a rounding past a maximum whose input an If reads too.
    """
    if isinstance(step := graph.step(node), MaxPool):
        return not step.on_levels
    if isinstance(step, PackedLayer):
        return step.input_kind == "float" and step.kind not in ("Embedding", "Weight")
    overhangs = node.op_type == "AveragePool" and bool(node.attributes.get_int("ceil_mode"))
    return step is None and (overhangs or node.op_type in FLOAT_PRODUCTS)


def _is_rounded(graph: LayerGraph, value: ir.Value) -> bool:
    while (source := value.producer()) and source.op_type in _MOVES:
        value = inputs_of(source)[0]
    return isinstance(graph.step(source), Rounding | DequantizeStep)
