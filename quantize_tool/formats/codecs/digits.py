"""The fixed widths: codes as the digits of bytes. docs/formats.md gives each one's bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from quantize_tool.formats.codecs.codec import Bytes, Codes, Width, as_indices

if TYPE_CHECKING:
    from onnx_ir import Value

    from quantize_tool.formats.builder import Builder
    from quantize_tool.formats.codecs.codec import LookUp


@dataclass(frozen=True)
class Digits(Width):
    """Each code's position in `levels` is a digit in `base`. A byte's first is its lowest."""

    base: int
    digits_per_byte: int

    @property
    def positions(self) -> Bytes:
        """The digits of every byte. One that no code has, as int4's last, is lowered to one."""
        places = self.base ** np.arange(self.digits_per_byte + 1)
        digits = np.arange(places[-1])[:, None] // places[:-1] % self.base
        return np.asarray(digits.clip(max=len(self.levels) - 1), np.uint8)

    @property
    def _byte_codes(self) -> Codes:
        return np.array(self.levels, np.int8)[self.positions]

    def row_bytes(self, length: int) -> int:
        return -(-length // self.digits_per_byte)

    def pack(self, codes: Codes) -> Bytes:
        packed = np.zeros((len(codes), self.row_bytes(codes.shape[1])), np.uint8)
        for place in range(self.digits_per_byte):
            shifted = codes[:, place :: self.digits_per_byte].view(np.uint8) + np.uint8(self.top)
            digits = shifted // np.uint8(self.levels.step)
            packed[:, : digits.shape[1]] += digits * np.uint8(self.base**place)
        return packed

    def check(self, packed: Bytes, rows: int, length: int) -> None:
        super().check(packed, rows, length)
        is_valid = np.isin(np.arange(256), self.pack(self._byte_codes))
        if (wrong := packed[~is_valid[packed]]).size:
            raise ValueError(f"byte {wrong[0]} does not hold {self.name} codes")

    def unpack(self, packed: Bytes, rows: int, length: int) -> Codes:
        self.check(packed, rows, length)
        slots = packed.shape[1] * self.digits_per_byte
        return np.ascontiguousarray(self._byte_codes[packed].reshape(rows, slots)[:, :length])

    def decode(self, op: Builder, packed: Value, length: Value) -> Value:
        groups = op("Gather", self._table(op, 0), as_indices(op, packed))
        outer = op("Shape", packed, end=-1)
        slots = op("Mul", op("Shape", packed, start=-1), self.digits_per_byte)
        padded = op("Reshape", groups, op("Concat", outer, slots, axis=0), allowzero=1)
        return op("Slice", padded, [0], length, [-1])

    def decode_transposed(self, op: Builder, packed: Value, shape: Value) -> Value:
        """Transpose the bytes, which takes less memory than transposing the codes."""
        columns = op("Transpose", packed, perm=[1, 0])
        by_place = op("Gather", self._table(op, 1), as_indices(op, columns), axis=1)
        k = op("Unsqueeze", op("Range", 0, op("Gather", shape, 1), 1), [1])
        place, byte = op("Mod", k, self.digits_per_byte), op("Div", k, self.digits_per_byte)
        return op("GatherND", by_place, op("Concat", place, byte, axis=1))

    def decode_values(
        self, op: Builder, packed: Value, rank: int, length: int, look_up: LookUp
    ) -> Value:
        """Look up all the values of a byte at once."""
        return self.as_rows(op, look_up(as_indices(op, packed), self.positions), rank, length)

    def decode_nibbles(self, op: Builder, packed: Value, count: Value, nibbles: Bytes) -> Value:
        """Rows of `count` bytes with two codes each, the i-th level written as `nibbles[i]`.

        It never holds a byte for each code. What follows a row's last code is arbitrary.
        """
        # With an odd number of digits, a byte ends in the middle of a new one: take two at a time.
        per_byte, group = self.digits_per_byte, 1 + self.digits_per_byte % 2
        width = group * per_byte // 2
        needed = op("Mul", op("Div", op("Add", count, [width - 1]), [width]), [group])
        missing = op("Sub", needed, op("Shape", packed, start=1))
        padded = op("Pad", packed, op("Concat", [0], [0], [0], missing, axis=0))
        shares = []
        for place in range(group):
            margins = (place * per_byte, (group - 1 - place) * per_byte)
            table = np.pad(nibbles[self.positions], [(0, 0), margins])
            index = as_indices(op, op("Slice", padded, [place], needed, [1], [group]))
            shares.append(op("Gather", table[:, 0::2] | table[:, 1::2] << 4, index))
        flat = op("Flatten", op("BitwiseOr", *shares) if group == 2 else shares[0])
        return op("Slice", flat, [0], count, [1])

    def as_rows(self, op: Builder, groups: Value, rank: int, length: int) -> Value:
        """`[..., bytes, digits_per_byte]` to `[..., length]`, with `rank` leading axes."""
        slots = self.row_bytes(length) * self.digits_per_byte
        rows = op("Reshape", groups, [*[0] * rank, slots])
        return rows if slots == length else op("Slice", rows, [0], [length], [-1])

    def _table(self, op: Builder, bytes_axis: int) -> Value:
        """The codes of every byte. Computing them takes less of a file than storing them."""
        every_byte = op("Range", 0, self.base**self.digits_per_byte, 1)
        places = [self.base**place for place in range(self.digits_per_byte)]
        if bytes_axis:
            shifted = op("Div", every_byte, op("Unsqueeze", places, [1]))
        else:
            shifted = op("Div", op("Unsqueeze", every_byte, [1]), places)
        alphabet = np.arange(self.base) * self.levels.step - self.top
        return op("Gather", alphabet.astype(np.int8), op("Mod", shifted, self.base))


@dataclass(frozen=True)
class TwoPlanes(Width):
    """A code is `low + base * high`, both codes of `plane`. A row's low ones come first."""

    plane: Digits

    def row_bytes(self, length: int) -> int:
        return 2 * self.plane.row_bytes(length)

    def pack(self, codes: Codes) -> Bytes:
        high, low = np.divmod(codes + np.int8(self.plane.top), np.int8(self.plane.base))
        return np.hstack([self.plane.pack(low - np.int8(self.plane.top)), self.plane.pack(high)])

    def check(self, packed: Bytes, rows: int, length: int) -> None:
        super().check(packed, rows, length)
        self.plane.check(packed.reshape(2 * rows, self.plane.row_bytes(length)), 2 * rows, length)

    def unpack(self, packed: Bytes, rows: int, length: int) -> Codes:
        super().check(packed, rows, length)
        low, high = (self.plane.unpack(half, rows, length) for half in np.hsplit(packed, 2))
        return low + np.int8(self.plane.base) * high

    def decode(self, op: Builder, packed: Value, length: Value) -> Value:
        halves = op.outputs(2, "Split", packed, axis=-1, num_outputs=2)
        codes = [self.plane.decode(op, half, length) for half in halves]
        low, high = (op("Cast", half, to=TensorProto.FLOAT) for half in codes)
        return op("Cast", op("Sum", low, *[high] * self.plane.base), to=TensorProto.INT8)

    def decode_values(
        self, op: Builder, packed: Value, rank: int, length: int, look_up: LookUp
    ) -> Value:
        index, half, shares = as_indices(op, packed), self.plane.row_bytes(length), []
        for number in range(2):
            table = as_indices(op, self.plane.positions * np.uint8(self.plane.base**number))
            own = op("Slice", index, [number * half], [(number + 1) * half], [-1])
            shares.append(op("Gather", table, own))
        return look_up(self.plane.as_rows(op, op("Add", *shares), rank, length), None)


class WholeBytes(Width):
    """Each code is a byte in two's complement."""

    def row_bytes(self, length: int) -> int:
        return length

    def pack(self, codes: Codes) -> Bytes:
        return np.ascontiguousarray(codes).view(np.uint8)

    def unpack(self, packed: Bytes, rows: int, length: int) -> Codes:
        self.check(packed, rows, length)
        return packed.view(np.int8)

    def decode(self, op: Builder, packed: Value, length: Value) -> Value:
        return op("Cast", packed, to=TensorProto.INT8)

    def decode_transposed(self, op: Builder, packed: Value, shape: Value) -> Value:
        return op("Cast", op("Transpose", packed, perm=[1, 0]), to=TensorProto.INT8)

    def decode_values(
        self, op: Builder, packed: Value, rank: int, length: int, look_up: LookUp
    ) -> Value:
        """Look up bytes that are given as int8."""
        return look_up(op("Add", as_indices(op, packed), np.int32(self.top)), None)
