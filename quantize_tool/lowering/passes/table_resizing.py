"""Resize a constant image, such as a vision transformer's positions, by two matrix products.

With a free image size no runtime can fold the Resize, and onnxruntime's bicubic one then takes as
long as the rest of a small network. An axis's matrix is what Resize makes of an identity.
"""

from functools import partial

import onnx_ir as ir

from quantize_tool.lowering.layer_graph import Edge, LayerGraph, inputs_of, made_by
from quantize_tool.lowering.passes.dependence import depending_on


def resize_tables_by_products(graph: LayerGraph) -> None:
    varying = depending_on(graph, graph.model.graph.inputs)
    for node in graph.nodes:
        if made_by(y := node.outputs[0], "Resize") and _is_separable(node):
            table, *_, sizes = inputs_of(node)
            if table not in varying and sizes in varying:
                down, across = (_matrix(graph, node, table, sizes, axis) for axis in (2, 3))
                half = graph.operator(node, "MatMul", table, across)
                (whole,) = graph.add(node, ir.node("MatMul", []), [down, half], graph.edge(y))
                graph.redirect(y, whole)
                graph.remove(node)


def _is_separable(node: ir.Node) -> bool:
    """Whether it is given sizes, and changes only the last two of four axes."""
    before, after, named = inputs_of(node)[0].shape, node.outputs[0].shape, node.attributes
    if before is None or after is None or len(before) != 4 or not before.is_static():
        return False
    is_plain = "axes" not in named and len(node.inputs) == 4 and len(inputs_of(node)) == 2
    is_smooth = named.get_string("mode", "nearest") != "nearest"
    is_float = node.outputs[0].dtype == ir.DataType.FLOAT
    return is_plain and is_smooth and is_float and list(before)[:2] == list(after)[:2]


def _matrix(
    graph: LayerGraph, resize: ir.Node, table: ir.Value, sizes: ir.Value, axis: int
) -> ir.Value:
    """`[1, 1, new, old]` for the rows, and `[1, 1, old, new]` for the columns."""
    add = partial(graph.operator, resize)
    assert table.shape is not None
    old = table.shape.numpy()[axis]
    identity = add("Unsqueeze", add("EyeLike", add("ConstantOfShape", [old, old])), [0, 1])
    own = [int(number == axis) for number in range(4)]
    new = add("Add", add("Mul", sizes, own), [1, 1, old * own[3], old * own[2]])
    return graph.add(resize, resize, [identity, None, None, new], Edge(None, None))[0]
