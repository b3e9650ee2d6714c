"""A C program while it is built: its operations in order, and the basic ways to add one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantize_tool.targets.c.calls import Argument, CCall, Map, Operation, loops
from quantize_tool.targets.c.interface import Observation
from quantize_tool.targets.c.tensors import Buffer, Element, Tensor

#: The macro through which validation sees the input of each quantizer.
OBSERVE = "QT_OBSERVE"
_LARGEST_EXACT = 2**24
#: These stand for "no limit", and need not be exact.
_LIMITS = [limit for bits in (31, 63) for limit in (-(2**bits), 2**bits - 1)]


class Untranslatable(Exception):
    """The C operators cannot do this. The message is the reason, as the end of a sentence."""


def new_tensor(
    shape: Sequence[int], order: Sequence[int] | None = None, element: Element = "float"
) -> Tensor:
    return Tensor.dense(Buffer(math.prod(shape), element), shape, order)


def is_large(array: NDArray[Any]) -> bool:
    """Whether it has whole numbers that a float would round."""
    numbers = array[~np.isin(array, _LIMITS)] if array.dtype.kind in "iu" else np.empty(0)
    return bool(numbers.size) and max(int(numbers.max()), -int(numbers.min())) > _LARGEST_EXACT


def constant(values: ArrayLike, element: Element = "float") -> Tensor:
    """Values in flash. What repeats along an axis is stored once."""
    array = np.asarray(values)
    if element == "float" and is_large(array):
        raise Untranslatable("it has whole numbers above 2^24, which a float cannot hold")
    with np.errstate(over="ignore"):
        stored = array.astype(np.float32 if element == "float" else np.int64)
    for axis in range(array.ndim if array.size else 0):
        if (stored == (first := stored.take([0], axis))).all():
            stored = first
    buffer = Buffer(stored.size, element, values=stored.ravel())
    return Tensor.dense(buffer, stored.shape).broadcast(array.shape)


class Program:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.observations: list[Observation] = []
        #: By a tensor and a quantizer's constants, the levels that are there already.
        self.levels: dict[tuple[Any, ...], Tensor] = {}

    def map(self, function: str, *operands: Tensor | float) -> Tensor:
        """A function of functions.c, with broadcasting. The result lies as its fullest operand."""
        tensors = [x if isinstance(x, Tensor) else constant(x) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
        tensors = [x.broadcast(shape) for x in tensors]
        fullest = max(tensors, key=lambda x: (np.count_nonzero(x.strides), x.buffer.is_in_arena))
        y = new_tensor(shape, fullest.order)
        if y.size:
            self.operations.append(Map(function, y, tensors))
        return y

    def map_whole(self, function: str, y: Tensor, *operands: Tensor) -> Tensor:
        """A function of whole.c, by its letter. Any of the tensors may hold floats."""
        tensors = [y, *(x.broadcast(y.shape) for x in [*operands, operands[0], operands[0]][:3])]
        floats = sum((x.buffer.element == "float") << bit for bit, x in enumerate(tensors))
        if y.size:
            arguments: list[Argument] = [*loops(tensors), *tensors, floats, f"'{function}'"]
            self.operations.append(CCall("qt_map_whole", arguments, [y]))
        return y

    def copy(self, x: Tensor, y: Tensor) -> Tensor:
        """A whole number that y's floats cannot hold makes the outputs NaN."""
        if "int64_t" in (x.buffer.element, y.buffer.element):
            return self.map_whole("f" if y.buffer.element == "float" else "c", y, x)
        if y.size:
            self.operations.append(Map("qt_copy", y, [x.broadcast(y.shape)]))
        return y

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if viewed := x.reshaped(shape):
            return viewed
        element: Element = "int64_t" if x.buffer.element == "int64_t" else "float"
        return Tensor.dense(self.copy(x, new_tensor(x.shape, None, element)).buffer, shape)

    def along(
        self, function: str, axis: int, length: int, tensors: Sequence[Tensor], *rest: Argument
    ) -> Tensor:
        """An operator of lines.c, which turns each line along `axis` into `length` values."""
        shape = list(tensors[0].shape)
        if not shape[axis]:
            raise Untranslatable("it works along an axis of length 0")
        # Each of these reads a value of a line for the last time before it writes there.
        overwritable = tensors if length == shape[axis] and function != "qt_largest" else ()
        shape[axis] = length
        y = new_tensor(shape, tensors[0].order)
        arguments = *loops([y, *tensors], axis), y, *tensors, *rest
        self.operations.append(CCall(function, arguments, [y], overwritable=overwritable))
        return y

    def take(self, x: Tensor, axis: int, indices: Tensor) -> Tensor:
        """NumPy's `take_along_axis`."""
        first = x.sliced(axis, range(1))
        shape = np.broadcast_shapes(first.shape, indices.shape)
        y = new_tensor(shape, x.order)
        nest = loops([y, first.broadcast(shape), indices.broadcast(shape)])
        if y.size:
            arguments = *nest, y, x, indices, x.shape[axis], x.strides[axis]
            self.operations.append(CCall("qt_take", arguments, [y]))
        return y

    def observe(self, call: str, x: Tensor) -> None:
        """Show validation the input of a quantizer, as floats or as levels."""
        extent, is_levels = x.extent, x.buffer.element != "float"
        start, size = x.offset - extent.start, len(extent) * x.buffer.element_bytes
        self.observations.append(Observation(call, is_levels, size, start, x.shape, x.strides))
        span = Tensor(x.buffer, (len(extent),), (1,), extent.start)
        self.operations.append(CCall(OBSERVE, [span, size], []))
