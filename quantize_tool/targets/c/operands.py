"""A standard ONNX node as its translation into C sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.targets.c.program import Program, Untranslatable, constant
from quantize_tool.targets.c.tensors import Tensor
from quantize_tool.targets.c.weights import Weights


@dataclass(frozen=True)
class Packed:
    """A quantized weight that feeds a standard operator. Layers take it as it is stored."""

    weights: Weights
    #: For any other reader: adds the calls that expand it into the arena.
    unpack: Callable[[], Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape


#: An array is known before the program runs.
Value = NDArray[Any] | Tensor | Packed


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Packed):
        return value.unpack()
    return value if isinstance(value, Tensor) else constant(value)


@dataclass(frozen=True)
class Operands:
    program: Program
    node: ir.Node
    values: Sequence[Value | None]

    def get(self, index: int) -> Value | None:
        return self.values[index] if index < len(self.values) else None

    def value(self, index: int) -> Value:
        value = self.values[index]
        assert value is not None
        return value

    def tensor(self, index: int = 0) -> Tensor:
        return as_tensor(self.value(index))

    def tensors(self) -> list[Tensor]:
        return [as_tensor(value) for value in self.values if value is not None]

    def array(self, index: int, what: str) -> NDArray[Any] | None:
        """An input that must be known beforehand; None if it is left out."""
        value = self.get(index)
        if isinstance(value, Tensor | Packed):
            raise Untranslatable(f"its {what} would have to be computed while the model runs")
        return value

    def integers(self, index: int, what: str) -> list[int]:
        array = self.array(index, what)
        return [] if array is None else [int(number) for number in array.ravel()]

    def weights(self, index: int) -> Weights | None:
        """None for a value that is computed while the model runs."""
        value = self.values[index]
        if isinstance(value, np.ndarray):
            return Weights.of_floats(value)
        return value.weights if isinstance(value, Packed) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value


#: Adds a node's operations to the program, and returns its outputs.
Translation = Callable[[Operands], Tensor | Sequence[Tensor]]
