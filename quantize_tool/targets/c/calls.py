"""Calls of the C operators, and the constants that they take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from quantize_tool.targets.c.tensors import Tensor, merged_axes

#: A str is the name of a C function. A mapping or a tuple is an initializer in braces, which must
#: list every member. The others are passed as pointers.
Argument: TypeAlias = (
    "int | float | str | Mapping[str, Argument] | tuple[Argument, ...]"
    " | Tensor | NDArray[Any] | Structs | None"
)


@dataclass(frozen=True, eq=False)
class Structs:
    """A constant array of one of the operators' types."""

    type: str
    entries: Sequence[Argument]


@dataclass(frozen=True, eq=False)
class CCall:
    function: str
    arguments: Sequence[Argument]
    #: The arguments that it writes. A call without any is made for its own sake.
    results: Sequence[Tensor]
    #: The results that may be NULL if nothing reads them.
    optional: Sequence[Tensor] = ()
    #: The arguments whose memory the first result may take, if it lies as they do.
    overwritable: Sequence[Tensor] = ()
    comment: str = ""

    @property
    def tensors(self) -> list[Tensor]:
        return [argument for argument in self.arguments if isinstance(argument, Tensor)]

    @property
    def operands(self) -> list[Tensor]:
        written = {result.buffer for result in self.results}
        return [tensor for tensor in self.tensors if tensor.buffer not in written]

    def call(self) -> "CCall":
        return self


class Operation(Protocol):
    """A call, or something that fusion may still change before it becomes one."""

    def call(self) -> CCall: ...


def loops(tensors: Sequence[Tensor], along: int | None = None) -> tuple[Structs, int]:
    """The `axes` and `rank` that walk the tensors, in the order in which the first lies.

    The axis `along` is the innermost, and as long as in the second tensor.
    """
    order = [axis for axis in tensors[0].order if along is None or axis != along % tensors[0].ndim]
    outer = [tensor.transposed(order) for tensor in tensors]
    axes = merged_axes(outer[0].shape, outer)
    if along is not None:
        axes.insert(0, (tensors[1].shape[along], tuple(t.strides[along] for t in tensors)))
    entries = [(size, (*steps, 0, 0, 0, 0)[:4]) for size, steps in axes or [(1, ())]]
    return Structs("qt_axis", entries), len(entries)


@dataclass(frozen=True, eq=False)
class Map:
    """y = function(operands), element by element. All have one shape."""

    function: str
    y: Tensor
    operands: Sequence[Tensor]

    def call(self) -> CCall:
        a, b, c = [*self.operands, self.operands[0], self.operands[0]][:3]
        arguments = *loops([self.y, *self.operands]), self.y, a, b, c, self.function
        return CCall("qt_map", arguments, [self.y], overwritable=self.operands)
