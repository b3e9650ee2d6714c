"""Make one step of the six or seven operators of each RMS norm."""

import onnx_ir as ir

from quantize_tool.formats.decoder import RmsNorm
from quantize_tool.lowering.layer_graph import LayerGraph, inputs_of, made_by, numbers_of, sizes_of


def fuse_rms_norms(graph: LayerGraph) -> None:
    for node in graph.nodes:
        y = node.outputs[0]
        if not made_by(y, "Mul") or y.dtype != ir.DataType.FLOAT:
            continue
        for normal, gain in _either_way(node):
            found = _normalized(normal)
            if found and sizes_of(gain) == sizes_of(found[0])[-1:] != []:
                step = RmsNorm(found[1])
                graph.redirect(y, graph.add(node, step, [found[0], gain], graph.edge(y))[0])
                break
    graph.remove_unused()


def _normalized(value: ir.Value) -> tuple[ir.Value, float] | None:
    """x and epsilon, if the value is x / sqrt(mean(x²) + epsilon)."""
    quotients = [inputs_of(node) for node in [made_by(value, "Div")] if node]
    for x, factor in _either_way(made_by(value, "Mul")):
        if inverse := made_by(factor, "Reciprocal"):
            quotients.append([x, *inputs_of(inverse)])
    for x, divisor in quotients:
        root = made_by(divisor, "Sqrt")
        for mean, added in _either_way(root and made_by(root.inputs[0], "Add")):
            epsilon = numbers_of(added)
            if (
                epsilon
                and len(epsilon) == 1
                and len(sizes_of(added)) <= 1
                and _is_mean_square(mean, x)
            ):
                return x, epsilon[0]
    return None


def _is_mean_square(value: ir.Value, x: ir.Value) -> bool:
    mean = made_by(value, "ReduceMean")
    if not mean or len(mean.inputs) != 2 or not mean.attributes.get_int("keepdims", 1):
        return False
    power, product = (made_by(mean.inputs[0], op_type) for op_type in ("Pow", "Mul"))
    is_power = power is not None and power.inputs[0] is x and numbers_of(power.inputs[1]) == [2]
    is_square = is_power or (product is not None and inputs_of(product) == [x, x])
    return is_square and numbers_of(mean.inputs[1]) in ([-1], [len(sizes_of(x)) - 1])


def _either_way(node: ir.Node | None) -> list[list[ir.Value]]:
    return [inputs_of(node), inputs_of(node)[::-1]] if node else []
