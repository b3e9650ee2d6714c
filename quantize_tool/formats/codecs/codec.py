"""What a way of storing codes must provide, and what it gets for that."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

if TYPE_CHECKING:  # Reading a file needs only onnx and onnxruntime.
    from onnx_ir import Value

    from quantize_tool.formats.builder import Builder

    #: Gives the values of the codes whose positions in `levels` are `index`, or `table[index]`.
    LookUp = Callable[[Value, NDArray[np.uint8] | None], Value]

Codes = NDArray[np.int8]
Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Codec(ABC):
    """A set of codes and the way that they are stored, in NumPy and in ONNX.

    A subclass writes the four abstract methods. The other decoders follow from `decode`, and it
    overrides them only to save a runtime time or memory.

    Attributes:
        name: The encoding, as a node's type spells it: one word with no underscore.
        levels: The codes: ±1, or every whole number between a bound and its negative.
        version: The first version of the ONNX format that has it.
    """

    name: str
    levels: range
    version: int

    @abstractmethod
    def pack(self, codes: Codes) -> Bytes:
        """Store `[rows, length]` codes, all of which are in `levels`."""

    @abstractmethod
    def unpack(self, packed: Bytes, rows: int, length: int) -> Codes:
        """Give back the codes. Raises ValueError for bytes that `pack` cannot have written."""

    @abstractmethod
    def size(self, rows: int, length: int) -> int:
        """The bytes that `pack` gives, or an estimate if they depend on the codes."""

    @abstractmethod
    def decode(self, op: Builder, packed: Value, length: Value) -> Value:
        """`unpack` in ONNX operators. `length` is int64 `[1]`, and the codes are int8."""

    @property
    def top(self) -> int:
        """The largest code."""
        return self.levels[-1]

    @property
    def bits(self) -> float:
        """For each code of a long row."""
        length = math.lcm(*range(1, 9))
        return 8 * self.size(1, length) / length

    def check(self, packed: Bytes, rows: int, length: int) -> None:
        """Raise what `unpack` would."""
        self.unpack(packed, rows, length)

    def decode_as(self, op: Builder, packed: Value, shape: Value) -> Value:
        """The codes of a weight of `shape`, in that shape."""
        return op("Reshape", self.decode(op, packed, row_length(op, shape)), shape)


class Width(Codec):
    """A codec that gives each row the same bytes of its own, so that one row decodes alone.

    Its `decode` takes bytes with any leading axes, such as some rows of an embedding table.
    """

    @abstractmethod
    def row_bytes(self, length: int) -> int: ...

    def size(self, rows: int, length: int) -> int:
        return rows * self.row_bytes(length)

    def check(self, packed: Bytes, rows: int, length: int) -> None:
        if packed.shape != (rows, self.row_bytes(length)):
            raise ValueError(f"bytes of shape {packed.shape} are not {rows} rows of {length} codes")

    def decode_transposed(self, op: Builder, packed: Value, shape: Value) -> Value:
        """The codes of a matrix of `shape`, as `[length, rows]`."""
        return op("Transpose", self.decode(op, packed, row_length(op, shape)), perm=[1, 0])

    def decode_values(
        self, op: Builder, packed: Value, rank: int, length: int, look_up: LookUp
    ) -> Value:
        """What `look_up` has for each code, as `[..., length]` with `rank` leading axes.

        No Cast may lead to a Mul or a Sub. OpenVINO takes that for dequantizing, and folds nothing.
        """
        codes = as_indices(op, self.decode(op, packed, op.constant([length])))
        positions = op("Add", codes, np.int32(self.top))
        if self.levels.step > 1:
            positions = op("Div", positions, np.int32(self.levels.step))
        return look_up(positions, None)


def row_length(op: Builder, shape: Value) -> Value:
    """The product of a shape's sizes after the first, as `[1]`."""
    return op("ReduceProd", op("Slice", shape, [1], [99]))


def as_indices(op: Builder, x: Value | Bytes) -> Value:
    return op("Cast", x, to=TensorProto.INT32)
