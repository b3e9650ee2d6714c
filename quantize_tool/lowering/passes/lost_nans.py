"""Give NaN for a row whose input holds one, although bytes cannot carry it through the network.

The row would else get a confident result that means nothing.
"""

from functools import partial

import onnx_ir as ir

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import Rounding
from quantize_tool.lowering.layer_graph import LayerGraph, inputs_of
from quantize_tool.lowering.passes.dependence import depending_on


def carry_nan(graph: LayerGraph) -> None:
    """Only the first roundings are watched. A later one gets NaN only if the model makes it."""
    rounding = [node for node in graph.nodes if _rounds(graph, node)]
    later = depending_on(graph, (node.outputs[0] for node in rounding))
    entries: dict[ir.Value, list[ir.Value]] = {}
    for node in (node for node in rounding if inputs_of(node)[0] not in later):
        entries.setdefault(inputs_of(node)[0], []).append(node.outputs[0])
    outputs = graph.model.graph.outputs
    for x, rounded in entries.items():
        reached = depending_on(graph, rounded)
        for place, y in enumerate(outputs):
            if y in reached and y.dtype == ir.DataType.FLOAT and x.shape and y.shape is not None:
                outputs[place] = _with_nan(graph, x, y)


def _rounds(graph: LayerGraph, node: ir.Node) -> bool:
    step = graph.step(node)
    return isinstance(step, Rounding) or (isinstance(step, PackedLayer) and step.is_on_bytes)


def _with_nan(graph: LayerGraph, x: ir.Value, y: ir.Value) -> ir.Value:
    """Where the two do not both start with the batch, one NaN spoils all of `y`."""
    assert x.shape is not None and y.shape is not None
    add = partial(graph.operator, None)
    has_rows = len(y.shape) > 0 and x.shape[0] == y.shape[0] == "batch"
    total = add("ReduceSum", x, list(range(has_rows, len(x.shape))))
    nan_or_zero = add("Where", add("IsNaN", total), total, 0.0)
    shaped = add("Reshape", nan_or_zero, [0] * has_rows + [1] * (len(y.shape) - has_rows))
    return graph.add(None, ir.node("Add", []), [y, shaped], graph.edge(y))[0]
