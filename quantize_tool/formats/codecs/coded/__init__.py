"""The entropy code: a common code takes few bits, and standard operators decode it with no loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from quantize_tool.formats.codecs.codec import Bytes, Codec, Codes
from quantize_tool.formats.codecs.coded import encoder, operators
from quantize_tool.formats.codecs.coded.stream import HEADER_BYTES, Stream

if TYPE_CHECKING:
    from onnx_ir import Value

    from quantize_tool.formats.builder import Builder


class Coded(Codec):
    """All of a weight's codes as one stream of bytes."""

    def pack(self, codes: Codes) -> Bytes:
        return encoder.encode(codes.ravel()).to_bytes()

    def unpack(self, packed: Bytes, rows: int, length: int) -> Codes:
        return Stream.from_bytes(packed, rows * length).codes().reshape(rows, length)

    def size(self, rows: int, length: int) -> int:
        """At the two bits that a code usually takes."""
        return HEADER_BYTES + rows * length // 4

    def decode(self, op: Builder, packed: Value, length: Value) -> Value:
        return self.decode_as(op, packed, op("Concat", [-1], length, axis=0))

    def decode_as(self, op: Builder, packed: Value, shape: Value) -> Value:
        return operators.decode(op, packed, shape)
