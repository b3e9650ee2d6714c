"""Whole numbers of 64 bits, where floats would change the result.

Ids that index a table, masks and lengths are as exact in floats, and stay floats. A hash of an id,
or the difference of two timestamps, needs the lowest bits of a large number.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.lowering.layer_graph import LayerGraph, constant_of, inputs_of
from quantize_tool.targets.c.operands import Operands, Translation, Value, as_tensor
from quantize_tool.targets.c.program import Program, constant, is_large, new_tensor
from quantize_tool.targets.c.tensors import Element, Tensor

#: By ONNX operator, the letter of its function in whole.c.
_LETTERS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Min": "v", "Max": "A"}
_LETTERS |= {"BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"}
_REDUCTIONS = {"ReduceSum": "+", "ReduceProd": "*", "ReduceMin": "v", "ReduceMax": "A"}
#: These can make a small number of a large one.
_SHRINKING = {"Mod", "Div", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"}
_SHRINKING |= {"ArgMax", "ArgMin", "TopK"}
_COMPARISONS = {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"}
#: By operator that only moves data, the places of the inputs that it moves.
_MOVED = {"Concat": slice(None), "Gather": slice(1), "GatherElements": slice(1)}
_MOVED |= {"GatherND": slice(1), "Trilu": slice(1), "Pad": slice(0, 3, 2)}
_PART_BITS = 22


def _is_whole(value: ir.Value | None) -> bool:
    return bool(value is not None and value.dtype and value.dtype.is_integer())


def exact_values(graph: ir.Graph) -> set[ir.Value]:
    """The whole numbers whose every bit may count, however large they are."""
    exact = set(filter(_is_whole, graph.outputs))
    for node in reversed(graph):
        given = node.inputs[_MOVED.get(node.op_type, slice(None))]
        wholes = [value for value in given if value is not None and _is_whole(value)]
        known = [array for value in wholes if (array := constant_of(value)) is not None]
        can_cancel = node.op_type in {"Sub", *_COMPARISONS} and len(wholes) - len(known) > 1
        is_shrinking = node.op_type in _SHRINKING or can_cancel or any(map(is_large, known))
        if is_shrinking or (node.op_type != "Shape" and not exact.isdisjoint(node.outputs)):
            exact.update(wholes)
    return exact


def takes_64_bits(graph: LayerGraph, x: ir.Value, exact: set[ir.Value]) -> bool:
    """Whether an input must be exact, and can be large. No index into a table is large."""
    is_index = any(
        isinstance(graph.step(node), PackedLayer) or (node.op_type == "Gather" and place == 1)
        for node, place in x.uses()
    )
    return x in exact and x.dtype is not None and x.dtype.bitwidth > 16 and not is_index


def _is_wide(value: Value | None) -> bool:
    if isinstance(value, Tensor):
        return value.buffer.element == "int64_t"
    return isinstance(value, np.ndarray) and is_large(value)


def as_floats(program: Program, value: Value | None) -> Value | None:
    if isinstance(value, Tensor) and _is_wide(value):
        return program.copy(value, new_tensor(value.shape))
    return value


def _map(program: Program, letter: str, *operands: Value | int, to: Element = "int64_t") -> Tensor:
    tensors = [
        constant(x, "int64_t") if isinstance(x, int | np.ndarray) else as_tensor(x)
        for x in operands
    ]
    y = new_tensor(np.broadcast_shapes(*(x.shape for x in tensors)), None, to)
    return program.map_whole(letter, y, *tensors)


def translate(node: Operands, exact: set[ir.Value], usual: Translation | None) -> Tensor | None:
    """None if the node is to work on floats. `usual` is its translation for those."""
    operator, result = node.node.op_type, node.node.outputs[0]
    data = node.values[_MOVED.get(operator, slice(None))]
    grows = operator == "Mul" and result in exact
    needs_bits = operator.startswith("Bit") and all(map(_is_whole, inputs_of(node.node)))
    if not (any(map(_is_wide, data)) or grows or needs_bits):
        return None
    if operator in _MOVED and usual:
        return _moved(node, usual)
    if (y := _computed(node)) is None or result.dtype is None or not _is_whole(result):
        return y
    if (bits := result.dtype.bitwidth) < 64:
        half = 2 ** (bits - 1) * result.dtype.is_signed()
        y = _map(node.program, "&", _map(node.program, "+", y, half), 2**bits - 1)
        y = _map(node.program, "-", y, half)
    return y


def _moved(node: Operands, usual: Translation) -> Tensor:
    """Move the numbers in three parts that floats can hold."""
    program, operator, total = node.program, node.node.op_type, constant(0, "int64_t")
    places = range(len(node.values))[_MOVED[operator]]
    for shift in range(0, 64, _PART_BITS):
        values = [
            _map(program, "&", _map(program, "r", x, shift), 2**_PART_BITS - 1, to="float")
            if place in places and x is not None
            else as_floats(program, x)
            for place, x in enumerate(node.values)
        ]
        part = usual(replace(node, values=values))
        assert isinstance(part, Tensor)
        total = _map(program, "|", total, _map(program, "l", part, shift))
    return total


def _computed(node: Operands) -> Tensor | None:
    program, operator = node.program, node.node.op_type
    x, *others = (value for value in node.values if value is not None)
    if operator in _LETTERS:
        letter = _LETTERS[operator]
        return reduce(lambda a, b: _map(program, letter, a, b), others, _map(program, "c", x))
    if operator in _REDUCTIONS:
        return _reduced(node, as_tensor(x), _REDUCTIONS[operator])
    if operator in _COMPARISONS:
        pair = (others[0], x) if operator in ("Greater", "LessOrEqual") else (x, others[0])
        holds = _map(program, "=" if operator == "Equal" else "<", *pair, to="float")
        return program.map("qt_not", holds) if "Or" in operator else holds
    match operator:
        case "Mod":
            return _map(program, "%" if node.attribute("fmod") else "m", x, *others)
        case "BitShift":
            return _map(program, node.attribute("direction")[0].lower(), x, *others)
        case "BitwiseNot":
            return _map(program, "^", x, -1)
        case "Where":
            return _map(program, "?", x, *others)
        case "Neg":
            return _map(program, "-", 0, x)
        case "Abs":
            return _map(program, "A", x, _map(program, "-", 0, x))
        case "Sign":
            return _map(program, "v", _map(program, "A", x, -1), 1)
        case "Clip":
            for place, letter in ((1, "A"), (2, "v")):
                x = x if node.get(place) is None else _map(program, letter, x, node.value(place))
            return _map(program, "c", x)
        case "Cast" | "CastLike" if _is_whole(node.node.inputs[0]):
            if node.node.outputs[0].dtype == ir.DataType.BOOL:
                return _map(program, "?", x, 1, 0, to="float")
            return _map(
                program, "c", x, to="int64_t" if _is_whole(node.node.outputs[0]) else "float"
            )
    return None


def _reduced(node: Operands, x: Tensor, letter: str) -> Tensor:
    axes: Sequence[int] = [axis % x.ndim for axis in node.integers(1, "axes")]
    axes = axes or range(0 if node.attribute("noop_with_empty_axes") else x.ndim)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    start = {"+": 0, "*": 1, "v": 2**63 - 1, "A": -(2**63)}[letter]
    y = node.program.copy(constant(start, "int64_t"), new_tensor(shape, None, "int64_t"))
    node.program.map_whole(letter, y.broadcast(x.shape), y, x)
    kept = [size for axis, size in enumerate(shape) if axis not in axes]
    return y if node.attribute("keepdims", 1) else node.program.reshape(y, kept)
