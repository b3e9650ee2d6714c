"""Decode a coded stream in ONNX operators, all of which a runtime folds when it loads the file.

No Cast may lead to a Mul or a Sub. OpenVINO takes that for dequantizing, and folds nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from quantize_tool.formats.codecs.codec import as_indices
from quantize_tool.formats.codecs.coded.stream import HEADER_BYTES, HEADER_FIELDS, WIDEST

if TYPE_CHECKING:
    from onnx_ir import Value

    from quantize_tool.formats.builder import Builder, Operand

    #: Gives a small tensor back, and may put off folding whatever reads it.
    Delay = Callable[[Operand], Operand]

_BUCKET_SIZES = 2 ** np.arange(WIDEST + 1, dtype=np.int32)
_END = [2**62]


class _Rounds:
    """Spreads the folding over several rounds of onnxruntime's optimiser, which halves its memory.

    A round frees no tensor until it ends. It never folds a Dropout, and the next round removes
    one whose mask has lost its reader. There are ten rounds, and other rewrites need a few.
    """

    def __init__(self, op: Builder) -> None:
        self._op, self._one = op, op.constant([1])

    def next(self, x: Operand) -> Value:
        """`x`, as a value that is constant only one round after the last that this gave."""
        op = self._op
        zero, mask = op.outputs(2, "Dropout", op("ConstantOfShape", self._one))
        self._one = op("Add", op("Cast", zero, to=TensorProto.INT64), op("Shape", mask))
        return op("Expand", x, self._one)


def decode(op: Builder, packed: Value, shape: Value) -> Value:
    """The int8 codes, in `shape`."""
    total, groups, width, *lengths, sizes = op.outputs(
        6, "Split", _header(op, packed), [1] * 5 + [7]
    )
    heads, *parts = op.outputs(7, "Split", op("Slice", packed, [HEADER_BYTES], _END), sizes)
    upper_widths, upper_table, upper_places, widths, table, places = parts
    later = _Rounds(op).next
    upper_heads = _fields(op, heads, op("Expand", as_indices(op, width), groups))
    upper_rows = _rows(op, upper_heads, upper_widths, later(upper_places), _now)
    buckets = _tuples(op, upper_table, lengths[0], upper_rows)
    rows = _rows(op, buckets, later(widths), places, later)
    codes = _tuples(op, op("Cast", table, to=TensorProto.INT8), lengths[1], rows)
    return op("Reshape", op("Slice", codes, [0], later(total)), shape)


def _header(op: Builder, packed: Value) -> Value:
    """The header's numbers."""
    header = op("Cast", op("Slice", packed, [0], [HEADER_BYTES]), to=TensorProto.INT64)
    starts, places = np.cumsum(HEADER_FIELDS) - HEADER_FIELDS, np.arange(max(HEADER_FIELDS))
    index = np.where(places < np.array(HEADER_FIELDS)[:, None], starts[:, None] + places, -1)
    digits = op("Gather", op("Pad", header, [0, 1]), index.astype(np.int32))
    return op("ReduceSum", op("Mul", digits, 256**places), [1], keepdims=0)


def _now(x: Operand) -> Operand:
    return x


def _rows(op: Builder, buckets: Value, widths: Value, places: Value, delay: Delay) -> Value:
    """Each tuple's row in a tier's table."""
    buckets, widths = as_indices(op, buckets), as_indices(op, widths)
    place = _fields(op, places, op("Gather", widths, buckets), delay)
    starts = op("CumSum", op("Gather", _BUCKET_SIZES, widths), 0, exclusive=1)
    return op("Add", op("Gather", delay(starts), buckets), as_indices(op, place))


def _tuples(op: Builder, table: Value, length: Value, rows: Value) -> Value:
    table = op("Reshape", table, op("Concat", [-1], length, axis=0))
    return op("Reshape", op("Gather", table, rows), [-1])


def _fields(op: Builder, run: Value, widths: Value, delay: Delay = _now) -> Value:
    """The fields of bits in `run`. Bytes take a quarter of the memory of whole words."""
    starts = op("CumSum", widths, 0, exclusive=1)
    byte = op("Div", starts, delay(np.array([8], np.int32)))
    bit = op("BitwiseAnd", op("Cast", starts, to=TensorProto.UINT8), np.uint8(7))
    padded = op("Pad", run, [0, 2])
    low = op("BitShift", op("Gather", padded, byte), bit, direction="RIGHT")
    # In two steps, since a shift by 8 is not defined.
    following = op("BitShift", op("Slice", padded, [1], _END), np.uint8(1), direction="LEFT")
    rest = op("BitwiseXor", bit, np.uint8(7))
    high = op("BitShift", op("Gather", following, byte), rest, direction="LEFT")
    masks = op("Gather", (_BUCKET_SIZES - 1).astype(np.uint8), widths)
    return op("BitwiseAnd", op("BitwiseOr", low, high), masks)
