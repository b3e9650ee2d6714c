"""Buffers, and strided views of them. Taking a view costs the C program nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from numpy.typing import NDArray

Element = Literal["float", "uint8_t", "int64_t"]


@dataclass(eq=False)
class Buffer:
    """Memory: a constant if it has `values`, the caller's if it has a `parameter`, else arena."""

    size: int
    element: Element = "float"
    values: NDArray[Any] | None = None
    parameter: str | None = None
    #: The elements before this one are never used, and take no room.
    start: int = 0

    @property
    def is_in_arena(self) -> bool:
        return self.values is None and self.parameter is None

    @property
    def element_bytes(self) -> int:
        return {"uint8_t": 1, "float": 4, "int64_t": 8}[self.element]

    @property
    def words(self) -> int:
        """Its room, in floats."""
        return -(-(self.size - self.start) * self.element_bytes // 4)


@dataclass(frozen=True)
class Tensor:
    """Strides and the offset count elements. An axis of size 1 has the stride 0."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(buffer: Buffer, shape: Sequence[int], order: Sequence[int] | None = None) -> "Tensor":
        """`order` lists the axes from the outermost in memory to the innermost."""
        strides, stride = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], stride = stride, stride * shape[axis]
        return Tensor(buffer, (), ()).viewed(shape, strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost."""
        return sorted(range(self.ndim), key=lambda axis: -(abs(self.strides[axis]) or math.inf))

    @property
    def extent(self) -> range:
        """From the first element of the buffer that it holds to the last."""
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        first = self.offset + sum(min(reach, 0) for reach in reaches)
        return range(first, first + sum(map(abs, reaches)) + 1)

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of its buffer once."""
        dense = Tensor.dense(self.buffer, self.shape, self.order)
        return self.size == self.buffer.size and self == dense

    def lies_like(self, other: "Tensor") -> bool:
        """Whether both fill their buffers, in the same order."""
        return self.is_whole and other.is_whole and self == replace(other, buffer=self.buffer)

    def viewed(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Tensor":
        steps = (int(step) * (size != 1) for size, step in zip(shape, strides, strict=True))
        return Tensor(
            self.buffer, tuple(map(int, shape)), tuple(map(int, steps)), self.offset + shift
        )

    def transposed(self, axes: Sequence[int]) -> "Tensor":
        return self.viewed([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def moved(self, axis: int, place: int) -> "Tensor":
        axes = list(range(self.ndim))
        axes.insert(place % self.ndim, axes.pop(axis))
        return self.transposed(axes)

    def sliced(self, axis: int, picks: range) -> "Tensor":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(picks), strides[axis] * picks.step
        return self.viewed(shape, strides, picks.start * self.strides[axis])

    def at(self, axis: int, index: int) -> "Tensor":
        """One entry along an axis, without that axis."""
        moved = self.moved(axis, 0)
        return self.viewed(moved.shape[1:], moved.strides[1:], index * self.strides[axis])

    def with_axes(self, place: int, count: int = 1) -> "Tensor":
        """With new axes of size 1."""
        shape, strides = list(self.shape), list(self.strides)
        shape[place:place] = strides[place:place] = [1] * count
        return self.viewed(shape, strides)

    def broadcast(self, shape: Sequence[int]) -> "Tensor":
        return self.viewed(shape, self.with_axes(0, len(shape) - self.ndim).strides)

    def reshaped(self, shape: Sequence[int]) -> "Tensor | None":
        """None if no strides describe that shape, so that it takes a copy."""
        runs = [(size, step) for size, (step,) in merged_axes(self.shape, [self])]
        strides, (left, step) = [], (1, 0)
        for size in reversed(shape):
            if left == 1 and runs:
                left, step = runs.pop(0)
            if size == 0 or left % size:
                return self.viewed(shape, shape) if self.size == 0 else None
            strides.append(step)
            left, step = left // size, step * size
        return self.viewed(shape, strides[::-1])


def merged_axes(
    shape: Sequence[int], tensors: Sequence[Tensor]
) -> list[tuple[int, tuple[int, ...]]]:
    """The fewest loops that walk tensors of one shape, innermost first: sizes and strides."""
    loops: list[tuple[int, tuple[int, ...]]] = []
    for axis in reversed(range(len(shape))):
        steps = tuple(tensor.strides[axis] for tensor in tensors)
        if loops and steps == tuple(loops[-1][0] * step for step in loops[-1][1]):
            loops[-1] = loops[-1][0] * shape[axis], loops[-1][1]
        elif shape[axis] != 1:
            loops.append((shape[axis], steps))
    return loops
