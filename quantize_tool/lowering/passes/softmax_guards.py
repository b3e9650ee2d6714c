"""Make attention's guard against NaN cheap.

PyTorch's exporter writes it as `Where(IsNaN(p), 0, p)` after the softmax, which takes onnxruntime
longer than both of attention's products. No probability is negative, so `p > 0 ? p : 0` is equal.
"""

import onnx_ir as ir

from quantize_tool.lowering.layer_graph import inputs_of


def simplify_softmax_guards(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type != "Where" or node.domain:
            continue
        condition, fill, probabilities = inputs_of(node)
        test, source = condition.producer(), probabilities.producer()
        constant = ir.convenience.get_const_tensor(fill)
        if test is None or source is None or constant is None:
            continue
        is_zero = constant.size == 1 and len(constant.shape) <= 1 and not constant.numpy().any()
        is_guard = test.op_type == "IsNaN" and test.inputs[0] is probabilities
        if is_zero and is_guard and source.op_type == "Softmax" and fill.dtype == ir.DataType.FLOAT:
            guard = ir.node("ThresholdedRelu", [probabilities], {"alpha": 0.0})
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], [guard], node.outputs, guard.outputs
            )
