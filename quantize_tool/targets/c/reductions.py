"""Operators that work along axes: reductions, softmax, normalization and ranking."""

import math

import numpy as np

from quantize_tool.targets.c.operands import Operands, Translation
from quantize_tool.targets.c.pooling import Pooling, pool
from quantize_tool.targets.c.program import Program, Untranslatable, constant
from quantize_tool.targets.c.tensors import Tensor

#: By operator: the functions for each element, for each pair, and for the result.
_REDUCTIONS = {
    "ReduceSum": (None, "qt_add", None),
    "ReduceMean": (None, "qt_add", None),
    "ReduceProd": (None, "qt_multiply", None),
    "ReduceMax": (None, "qt_maximum", None),
    "ReduceMin": (None, "qt_minimum", None),
    "ReduceL1": ("qt_abs", "qt_add", None),
    "ReduceL2": ("qt_square", "qt_add", "qt_sqrt"),
    "ReduceSumSquare": ("qt_square", "qt_add", None),
}


def _reduce(node: Operands) -> Tensor:
    program, x, operator = node.program, node.tensor(), node.node.op_type
    axes = [axis % x.ndim for axis in node.integers(1, "axes")]
    if not axes and node.attribute("noop_with_empty_axes"):
        return x
    reduced = [axis for axis in x.order if axis in axes or not axes]
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    shape, count = [x.shape[axis] for axis in kept], math.prod(x.shape[axis] for axis in reduced)
    ordered = x.transposed(kept + reduced)
    image = ordered.reshaped((1, math.prod(shape), 1, count))
    if image and operator in ("ReduceMean", "ReduceMax"):
        # As pooling, it can be fused into the layer before it.
        y = pool(program, image, Pooling.over_all(1, count, operator == "ReduceMean"))
    else:
        y = _reduce_lines(program, program.reshape(ordered, (*shape, count)), operator)
    if node.attribute("keepdims", 1):
        shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    return program.reshape(y, shape)


def _reduce_lines(program: Program, lines: Tensor, operator: str) -> Tensor:
    if operator == "ReduceLogSumExp":
        peak = _reduce_lines(program, lines, "ReduceMax")
        shares = program.along("qt_log_softmax", -1, lines.shape[-1], [lines])
        return program.map("qt_subtract", peak, _reduce_lines(program, shares, "ReduceMax"))
    before, pairs, after = _REDUCTIONS[operator]
    y = program.along("qt_reduce", -1, 1, [program.map(before, lines) if before else lines], pairs)
    if operator == "ReduceMean":
        return program.map("qt_divide", y, lines.shape[-1])
    return program.map(after, y) if after else y


def _softmax(node: Operands) -> Tensor:
    x, axis = node.tensor(), node.attribute("axis", -1)
    y = node.program.along("qt_log_softmax", axis, x.shape[axis], [x])
    return node.program.map("qt_exp", y) if node.node.op_type == "Softmax" else y


def _cumulative_sum(node: Operands) -> Tensor:
    x, (axis,) = node.tensor(), node.integers(1, "axis")
    if node.attribute("exclusive") or node.attribute("reverse"):
        raise Untranslatable("the C operators sum only from the start of an axis")
    return node.program.along("qt_cumulative_sum", axis, x.shape[axis], [x])


def _standardized(node: Operands, axis: int) -> Tensor:
    """The first input, over all its axes from `axis` on, whichever way those lie."""
    x, epsilon = node.tensor(), node.attribute("epsilon", 1e-5)
    order = [*range(axis), *(other for other in x.order if other >= axis)]
    ordered = x.transposed(order)
    lines = node.program.reshape(ordered, (*x.shape[:axis], math.prod(x.shape[axis:])))
    y = node.program.along("qt_standardize", -1, lines.shape[-1], [lines], float(epsilon))
    return node.program.reshape(y, ordered.shape).transposed(np.argsort(order).tolist())


def _layer_norm(node: Operands) -> Tensor:
    y = _standardized(node, node.attribute("axis", -1) % node.tensor().ndim)
    return node.program.map(
        "qt_affine", y, node.tensor(1), 0 if node.get(2) is None else node.tensor(2)
    )


def _instance_norm(node: Operands) -> Tensor:
    y = _standardized(node, 2)
    return node.program.map(
        "qt_affine", y, *(node.tensor(n).with_axes(1, y.ndim - 2) for n in (1, 2))
    )


def _batch_norm(node: Operands) -> Tensor:
    x = node.tensor()
    if node.attribute("training_mode"):
        raise Untranslatable("it normalizes by the statistics of a batch")
    weight, bias, mean, variance = (
        np.asarray(node.array(n, "statistics"), float) for n in range(1, 5)
    )
    gain = weight / np.sqrt(variance + node.attribute("epsilon", 1e-5))
    terms = (constant(term).with_axes(1, x.ndim - 2) for term in (gain, bias - mean * gain))
    return node.program.map("qt_affine", x, *terms)


def _arg_extreme(node: Operands) -> Tensor:
    if node.attribute("select_last_index"):
        raise Untranslatable("it takes the last of equal values, and the C operators the first")
    axis, sign = node.attribute("axis", 0), 1.0 if node.node.op_type == "ArgMax" else -1.0
    y = node.program.along("qt_largest", axis, 1, [node.tensor()], 1, sign)
    return y if node.attribute("keepdims", 1) else y.at(axis, 0)


def _top_k(node: Operands) -> list[Tensor]:
    x, (count,), axis = node.tensor(), node.integers(1, "count"), node.attribute("axis", -1)
    sign = 1.0 if node.attribute("largest", 1) else -1.0
    indices = node.program.along("qt_largest", axis, count, [x], count, sign)
    return [node.program.take(x, axis, indices), indices]


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys([*_REDUCTIONS, "ReduceLogSumExp"], _reduce),
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "CumSum": _cumulative_sum,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "TopK": _top_k,
}
