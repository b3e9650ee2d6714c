"""The entropy code: a common code takes few bits, and standard operators decode it with no loop."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from quantize_tool.formats.codecs.codec import Bytes, Codec, Codes
from quantize_tool.formats.codecs.coded import encoder, operators
from quantize_tool.formats.codecs.coded.stream import HEADER_BYTES, Stream

if TYPE_CHECKING:
    from onnx_ir import Value

    from quantize_tool.formats.builder import Builder

#: By a digest of their codes, the last streams. A search, its trial file, the export and the
#: summary all pack the same ones, which takes far longer than rounding them.
_RECENT: dict[bytes, Bytes] = {}
_RECENT_BYTES, _RECENT_STREAMS = 1 << 27, 1024


class Coded(Codec):
    """All of a weight's codes as one stream of bytes."""

    def pack(self, codes: Codes) -> Bytes:
        flat = np.ascontiguousarray(codes).ravel()
        key = hashlib.sha256(flat.data).digest()
        if (packed := _RECENT.pop(key, None)) is None:
            packed = encoder.encode(flat).to_bytes()
        _RECENT[key] = packed
        while sum(map(len, _RECENT.values())) > _RECENT_BYTES or len(_RECENT) > _RECENT_STREAMS:
            del _RECENT[next(iter(_RECENT))]
        return packed.copy()

    def unpack(self, packed: Bytes, rows: int, length: int) -> Codes:
        return Stream.from_bytes(packed, rows * length).codes().reshape(rows, length)

    def size(self, rows: int, length: int) -> int:
        """At the two bits that a code usually takes."""
        return HEADER_BYTES + rows * length // 4

    def decode(self, op: Builder, packed: Value, length: Value) -> Value:
        return self.decode_as(op, packed, op("Concat", [-1], length, axis=0))

    def decode_as(self, op: Builder, packed: Value, shape: Value) -> Value:
        return operators.decode(op, packed, shape)
