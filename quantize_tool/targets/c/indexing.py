"""Operators that join, pad, resize or index tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantize_tool.targets.c.calls import CCall, loops
from quantize_tool.targets.c.operands import Operands, Translation, Value, as_tensor
from quantize_tool.targets.c.program import Program, Untranslatable, constant, new_tensor
from quantize_tool.targets.c.tensors import Tensor

#: By a scatter's `reduction`.
_COMBINATIONS = {
    "none": "qt_copy",
    "add": "qt_add",
    "mul": "qt_multiply",
    "max": "qt_maximum",
    "min": "qt_minimum",
}


def _picked(program: Program, x: Tensor, axis: int, indices: Value) -> Tensor:
    """NumPy's `take`. Evenly spaced indices that are known beforehand give a view."""
    axis %= x.ndim
    if isinstance(indices, np.ndarray) and indices.size:
        flat = indices.ravel() % x.shape[axis]
        step = int(flat[1] - flat[0]) if len(flat) > 1 else 1
        if step and (np.diff(flat) == step).all():
            picks = x.sliced(axis, range(flat[0], flat[-1] + step, step))
            return program.reshape(picks, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    given = as_tensor(indices)
    indices = given.with_axes(given.ndim, x.ndim - axis - 1).with_axes(0, axis + 1)
    return program.take(x.with_axes(axis + 1, given.ndim), axis, indices).at(axis, 0)


def _concat(node: Operands) -> Tensor:
    parts, axis, start = node.tensors(), node.attribute("axis"), 0
    largest = max(parts, key=lambda part: (part.buffer.is_in_arena, part.size))
    shape = list(largest.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    y = new_tensor(shape, largest.order)
    for part in parts:
        node.program.copy(part, y.sliced(axis, range(start, start + part.shape[axis])))
        start += part.shape[axis]
    return y


def _gather(node: Operands) -> Tensor:
    return _picked(node.program, node.tensor(), node.attribute("axis", 0), node.value(1))


def _gather_elements(node: Operands) -> Tensor:
    x, indices = node.tensors()
    axis = node.attribute("axis", 0) % x.ndim
    for other in set(range(x.ndim)) - {axis}:
        x = x.sliced(other, range(indices.shape[other]))
    return node.program.take(x, axis, indices)


def _flat_indices(program: Program, indices: Value, shape: Sequence[int]) -> Value:
    """Each last axis of `indices` as one index into the first axes of `shape`."""
    sizes = tuple(shape[: indices.shape[-1]])
    if isinstance(indices, np.ndarray):
        return np.asarray(np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), sizes, "wrap"))
    given, flat = as_tensor(indices), constant(0)
    for axis, size in enumerate(sizes):
        flat = program.map("qt_flat_index", flat, given.at(-1, axis), size)
    return flat


def _as_rows(program: Program, x: Tensor, axes: int) -> Tensor:
    return program.reshape(x, (math.prod(x.shape[:axes]), *x.shape[axes:]))


def _gather_nd(node: Operands) -> Tensor:
    program, x, indices = node.program, node.tensor(), node.value(1)
    if node.attribute("batch_dims"):
        raise Untranslatable("it indexes each row of a batch apart")
    rows = _as_rows(program, x, indices.shape[-1])
    return _picked(program, rows, 0, _flat_indices(program, indices, x.shape))


def _scattered(node: Operands, x: Tensor, axis: int, indices: Tensor, updates: Tensor) -> Tensor:
    """NumPy's `put_along_axis`, on a copy of x."""
    y = node.program.copy(x, new_tensor(x.shape, x.order))
    first = y.sliced(axis, range(1)).broadcast(updates.shape)
    nest = loops([first, updates, indices.broadcast(updates.shape)])
    function = _COMBINATIONS[node.attribute("reduction", "none")]
    arguments = *nest, y, updates, indices, y.shape[axis], y.strides[axis], function
    if updates.size:
        node.program.operations.append(CCall("qt_put", arguments, [y]))
    return y


def _scatter_elements(node: Operands) -> Tensor:
    x, indices, updates = node.tensors()
    return _scattered(node, x, node.attribute("axis", 0), indices, updates)


def _scatter_nd(node: Operands) -> Tensor:
    program, x, indices = node.program, node.tensor(), node.value(1)
    rows = _as_rows(program, x, indices.shape[-1])
    updates = _as_rows(program, node.tensor(2), len(indices.shape) - 1)
    flat = as_tensor(_flat_indices(program, indices, x.shape))
    column = program.reshape(flat, [flat.size]).with_axes(1, rows.ndim - 1)
    return program.reshape(_scattered(node, rows, 0, column, updates), x.shape)


def _one_hot(node: Operands) -> Tensor:
    x, (count,), values = node.tensor(), node.integers(1, "number of classes"), node.tensor(2)
    is_hot = node.program.map("qt_equal", x.with_axes(x.ndim), constant(np.arange(count)))
    y = node.program.map("qt_where", is_hot, values.at(0, 1), values.at(0, 0))
    return y.moved(-1, node.attribute("axis", -1))


def _pad(node: Operands) -> Tensor:
    program, x, pads = node.program, node.tensor(), node.integers(1, "padding")
    axes, mode = node.integers(3, "axes") or range(x.ndim), node.attribute("mode", "constant")
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        x = x.sliced(axis, range(max(-before, 0), x.shape[axis] + min(after, 0)))
        widths[axis] = max(before, 0), max(after, 0)
    if mode != "constant":
        for axis, width in enumerate(widths):
            x = _picked(program, x, axis, np.pad(np.arange(x.shape[axis]), width, mode))
        return x
    fill = constant(0) if node.get(2) is None else program.reshape(node.tensor(2), ())
    shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
    inside = y = program.copy(fill, new_tensor(shape, x.order))
    for axis, (before, _) in enumerate(widths):
        inside = inside.sliced(axis, range(before, before + x.shape[axis]))
    program.copy(x, inside)
    return y


def _triangle(node: Operands) -> Tensor:
    x, (diagonal,) = node.tensor(), node.integers(1, "diagonal") or [0]
    kept = (np.triu if node.attribute("upper", 1) else np.tril)(np.ones(x.shape[-2:]), diagonal)
    return node.program.map("qt_where", constant(kept), x, 0)


def _source_positions(rule: str, before: int, after: int, scale: float) -> NDArray[Any]:
    """Where each output of a resized axis lies among its inputs."""
    outputs = np.arange(after)
    if rule == "asymmetric":
        # In float32, as in PyTorch: a position may lie a rounding error from a whole number.
        return outputs.astype(np.float32) * np.float32(1 / scale)
    if rule == "align_corners":
        return outputs * (before - 1) / max(after - 1, 1)
    if rule not in ("half_pixel", "pytorch_half_pixel"):
        raise Untranslatable(f"it places its samples by the rule '{rule}'")
    return (outputs + 0.5) / scale - 0.5


def _resize(node: Operands) -> Tensor:
    program, x, mode = node.program, node.tensor(), node.attribute("mode", "nearest")
    is_nearest = mode == "nearest" and node.attribute("nearest_mode") == "floor"
    if not (is_nearest or mode == "linear") or node.attribute("antialias"):
        raise Untranslatable(
            "the C operators resize only by 'nearest' or linearly, without antialiasing"
        )
    rule = node.attribute("coordinate_transformation_mode", "half_pixel")
    scales, sizes = node.array(2, "scale"), node.integers(3, "size")
    for number, axis in enumerate(node.attribute("axes", range(x.ndim))):
        before = x.shape[axis]
        scale = sizes[number] / before if sizes or scales is None else float(scales[number])
        if scale == 1:
            continue
        after = sizes[number] if sizes else int(before * scale)
        positions = _source_positions(rule, before, after, scale).clip(0, before - 1)
        below = positions.astype(int)
        resized = _picked(program, x, axis, below)
        if not is_nearest:
            above = _picked(program, x, axis, np.minimum(below + 1, before - 1))
            shares = constant(positions - below).with_axes(1, x.ndim - axis % x.ndim - 1)
            resized = program.map("qt_interpolate", resized, above, shares)
        x = resized
    return x


TRANSLATIONS: dict[str, Translation] = {
    "Concat": _concat,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterElements": _scatter_elements,
    "OneHot": _one_hot,
    "ScatterND": _scatter_nd,
    "Pad": _pad,
    "Trilu": _triangle,
    "Resize": _resize,
}
