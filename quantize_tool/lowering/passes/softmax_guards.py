"""Make attention's guard against NaN cheap, and make it work.

For a boolean mask, PyTorch's exporter writes `Where(IsNaN(p), 0, p)` after the softmax, which takes
onnxruntime longer than both of attention's products. No probability is negative, so `p > 0 ? p : 0`
is equal.

It also writes the mask as the lowest float. A query with no key then gets the mean of the values,
and not the 0 that PyTorch gives. With minus infinity it gets NaN, which the guard makes 0.
"""

import numpy as np
import onnx_ir as ir

from quantize_tool.lowering.layer_graph import constant_of, inputs_of, made_by

_LOWEST = np.finfo(np.float32).min


def simplify_softmax_guards(graph: ir.Graph) -> None:
    masks: dict[ir.Value, ir.Value] = {}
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
            if _is_the_exporters(node) and (masking := made_by(source.inputs[0], "Add")):
                if (mask := inputs_of(masking)[1]) not in masks:
                    masks[mask] = _with_infinities(
                        graph, masking, mask, f"mask{len(masks)}#infinite"
                    )
                masking.replace_input_with(1, masks[mask])


def _is_the_exporters(guard: ir.Node) -> bool:
    """A model's own guard, after its own mask of the lowest float, does give the mean."""
    return "scaled_dot_product_attention" in guard.metadata_props.get("pkg.torch.onnx.fx_node", "")


def _with_infinities(graph: ir.Graph, before: ir.Node, mask: ir.Value, name: str) -> ir.Value:
    """A copy, since the model may have a mask of its own that equals it."""
    choice = made_by(mask, "Where")
    array = constant_of(choice.inputs[2] if choice else mask)
    if array is None or not (array == _LOWEST).any():
        return mask
    tensor = ir.tensor(np.where(array == _LOWEST, np.float32(-np.inf), array), name=name)
    graph.register_initializer(found := ir.val(name, const_value=tensor))
    if choice:
        graph.insert_before(before, copy := ir.node("Where", [*choice.inputs[:2], found]))
        found = copy.outputs[0]
    found.dtype, found.shape = ir.DataType.FLOAT, mask.shape
    return found
