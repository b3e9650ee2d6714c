"""Decode a coded stream in ONNX operators, all of which a runtime folds when it loads the file."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from quantize_tool.formats.codecs.codec import as_indices
from quantize_tool.formats.codecs.coded.stream import HEADER_BYTES, HEADER_FIELDS, WIDEST

if TYPE_CHECKING:
    from onnx_ir import Value

    from quantize_tool.formats.builder import Builder

_SIZES = 2 ** np.arange(WIDEST + 1, dtype=np.int32)
G = "ABCDE"


def decode(op: Builder, packed: Value, shape: Value) -> Value:
    """The int8 codes, in `shape`."""
    numbers = _header(op, packed)
    total, groups, width, *lengths, sizes = op.outputs(6, "Split", numbers, [1] * 5 + [7])
    body = op("Slice", packed, [HEADER_BYTES], [2**62])
    heads, *sections = op.outputs(7, "Split", body, sizes)
    symbols = _fields(op, heads, op("Expand", as_indices(op, width), groups))
    one = op.constant([1])
    def gate(name, x, dtype=None):
        nonlocal one
        if name not in G:
            return x
        one = _next_pass(op, one)
        return op("Reshape", x, op("Neg", one))
    for n, (length, (widths, table, places)) in enumerate(zip(lengths, (sections[:3], sections[3:]), strict=True)):
        buckets, widths = as_indices(op, symbols), as_indices(op, widths)
        starts = op("CumSum", op("Gather", _SIZES, widths), 0, exclusive=1)
        own = op("Gather", gate("aA"[n], widths), buckets)
        place = _fields(op, places, own, lambda x: gate("bB"[n], x))
        starts = gate("cC"[n], starts)
        rows = op("Add", op("Gather", starts, buckets), as_indices(op, place))
        if n:
            table = op("Cast", gate("D", table), to=TensorProto.INT8)
        table = op("Reshape", table, op("Concat", [-1], length, axis=0))
        symbols = op("Reshape", op("Gather", table, rows), [-1])
    return op("Reshape", op("Slice", symbols, [0], gate("E", total)), shape)


def _header(op: Builder, packed: Value) -> Value:
    header = op("Cast", op("Slice", packed, [0], [HEADER_BYTES]), to=TensorProto.INT64)
    starts, places = np.cumsum(HEADER_FIELDS) - HEADER_FIELDS, np.arange(4)
    index = np.where(places < np.array(HEADER_FIELDS)[:, None], starts[:, None] + places, -1)
    digits = op("Gather", op("Concat", header, [0], axis=0), index.astype(np.int32))
    return op("ReduceSum", op("Mul", digits, 256**places), [1], keepdims=0)


def _fields(op: Builder, run: Value, widths: Value, gate=lambda x: x) -> Value:
    """The fields of bits in `run`, as bytes."""
    starts, padded = op("CumSum", widths, 0, exclusive=1), op("Pad", gate(run), [0, 2])
    following = op("BitShift", op("Slice", padded, [1], [2**62]), np.uint8(1), direction="LEFT")
    byte = op("Div", starts, np.int32(8))
    bit = op("BitwiseAnd", op("Cast", starts, to=TensorProto.UINT8), np.uint8(7))
    low = op("BitShift", op("Gather", padded, byte), bit, direction="RIGHT")
    rest = op("BitwiseXor", bit, np.uint8(7))
    high = op("BitShift", op("Gather", following, byte), rest, direction="LEFT")
    masks = op("Gather", (_SIZES - 1).astype(np.uint8), widths)
    return op("BitwiseAnd", op("BitwiseOr", low, high), masks)


def _next_pass(op: Builder, one: Value) -> Value:
    kept, mask = op.outputs(2, "Dropout", op("Expand", 1.0, one))
    return op("Cast", op("Reshape", kept, op("Shape", mask)), to=TensorProto.INT64)
