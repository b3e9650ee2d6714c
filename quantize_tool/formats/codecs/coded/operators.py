"""Decode a coded stream in ONNX operators, all of which a runtime folds when it loads the file."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from quantize_tool.formats.codecs.codec import as_indices
from quantize_tool.formats.codecs.coded.stream import HEADER_BYTES, HEADER_FIELDS, WIDEST

if TYPE_CHECKING:
    from onnx_ir import Value

    from quantize_tool.formats.builder import Builder, Operand

#: The longest stream whose bits float32 counts exactly.
MOST_BYTES_FOR_FLOAT_SUMS = 2**24 // 8
_POWERS = 2 ** np.arange(WIDEST + 1, dtype=np.int32)
_EIGHT = np.array([8], np.int32)
_END = [2**62]


def decode(op: Builder, packed: Value, shape: Value) -> Value:
    """The int8 codes, in `shape`. Only outside a function is `packed` a known constant."""
    stored = packed.const_value
    return (_Decoder(op) if stored is None else _PlainDecoder(op, stored.size)).codes(packed, shape)


class _Decoder:
    """For onnxruntime, which keeps every tensor that it folds until that round of rewrites ends."""

    def __init__(self, op: Builder) -> None:
        self.op, self._one = op, op.constant([1])

    def codes(self, packed: Value, shape: Value) -> Value:
        op = self.op
        numbers = op.outputs(6, "Split", _header(op, packed), [1] * 5 + [7])
        total, groups, width, upper_length, length, sizes = numbers
        heads, *parts = op.outputs(7, "Split", op("Slice", packed, [HEADER_BYTES], _END), sizes)
        upper_widths, upper_table, upper_places, widths, table, places = parts

        heads = self.fields(heads, op("Expand", as_indices(op, width), groups), False)
        rows = self._rows(heads, self.later(upper_widths), upper_places, False)
        buckets = as_indices(op, self._tuples(self.later(upper_table), upper_length, rows))
        rows = self._rows(buckets, self.later(widths), places, True)
        codes = self._tuples(op("Cast", self.later(table), to=TensorProto.INT8), length, rows)
        return op("Reshape", op("Slice", codes, [0], total), shape)

    def later(self, x: Operand) -> Value:
        """`x`, as a value that is constant one round after the last that this gave.

        Spreading the work so halves the memory. No round folds a Dropout, but the next removes one
        whose mask has lost its reader. There are ten rounds, and other rewrites need a few.
        """
        op = self.op
        zero, mask = op.outputs(2, "Dropout", op("ConstantOfShape", self._one))
        self._one = op("Add", op("Cast", zero, to=TensorProto.INT64), op("Shape", mask))
        return op("Expand", x, self._one)

    def starts(self, sizes: Value) -> Value:
        return self.op("CumSum", sizes, 0, exclusive=1)

    def fields(self, run: Operand, widths: Value, is_long: bool) -> Value:
        """The fields of bits in `run`, as int32. Bytes take less memory on the way."""
        op, starts = self.op, self.starts(widths)
        byte = op("Div", starts, _EIGHT)
        padded = op("Pad", self.later(run) if is_long else run, [0, 2])
        bit = op("BitwiseAnd", op("Cast", starts, to=TensorProto.UINT8), np.uint8(7))
        low = op("BitShift", op("Gather", padded, byte), bit, direction="RIGHT")
        # In two steps, since a shift by 8 is not defined.
        following = op("BitShift", op("Slice", padded, [1], _END), np.uint8(1), direction="LEFT")
        rest = op("BitwiseXor", bit, np.uint8(7))
        high = op("BitShift", op("Gather", following, byte), rest, direction="LEFT")
        masks = op("Gather", (_POWERS - 1).astype(np.uint8), widths)
        found = op("BitwiseAnd", op("BitwiseOr", low, high), masks)
        return as_indices(op, self.later(found) if is_long else found)

    def _rows(self, buckets: Value, widths: Operand, places: Operand, is_long: bool) -> Value:
        """Each tuple's row in a tier's table."""
        op = self.op
        widths = op("Cast", widths, to=TensorProto.INT32)
        place = self.fields(places, op("Gather", widths, buckets), is_long)
        # In the round that ends the fields.
        starts = op("Expand", self.starts(op("Gather", _POWERS, widths)), self._one)
        return op("Add", op("Gather", starts, buckets), place)

    def _tuples(self, table: Value, length: Value, rows: Value) -> Value:
        op = self.op
        table = op("Reshape", table, op("Concat", [-1], length, axis=0))
        return op("Reshape", op("Gather", table, rows), [-1])


class _PlainDecoder(_Decoder):
    """For OpenVINO too, which takes no functions, and gets shifts of bytes wrong.

    It folds CumSum only on floats, and no Cast that leads to a Mul. Weights that it has not folded
    are still decoded only once, but then miss its integer kernels.
    """

    def __init__(self, op: Builder, size: int) -> None:
        super().__init__(op)
        self._sums_floats = size <= MOST_BYTES_FOR_FLOAT_SUMS

    def starts(self, sizes: Value) -> Value:
        if not self._sums_floats:
            return super().starts(sizes)
        return as_indices(self.op, super().starts(self.op("Cast", sizes, to=TensorProto.FLOAT)))

    def fields(self, run: Operand, widths: Value, is_long: bool) -> Value:
        op, starts = self.op, self.starts(widths)
        padded = as_indices(op, op("Pad", run, [0, 2]))
        following = op("Mul", op("Slice", padded, [1], _END), np.int32(256))
        pairs, eight = (
            op("Add", op("Slice", padded, [0], [-1]), following),
            self.later(_EIGHT) if is_long else _EIGHT,
        )
        held, bit = op("Gather", pairs, op("Div", starts, eight)), op("Mod", starts, eight)
        powers = self.later(_POWERS) if is_long else _POWERS
        return op("Mod", op("Div", held, op("Gather", powers, bit)), op("Gather", powers, widths))


def _header(op: Builder, packed: Value) -> Value:
    """The header's numbers."""
    header = op("Cast", op("Slice", packed, [0], [HEADER_BYTES]), to=TensorProto.INT64)
    starts, places = np.cumsum(HEADER_FIELDS) - HEADER_FIELDS, np.arange(max(HEADER_FIELDS))
    index = np.where(places < np.array(HEADER_FIELDS)[:, None], starts[:, None] + places, -1)
    digits = op("Gather", op("Pad", header, [0, 1]), index.astype(np.int32))
    return op("ReduceSum", op("Mul", digits, 256**places), [1], keepdims=0)
