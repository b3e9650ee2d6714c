"""The one way to write ONNX operators, in a graph or in the body of a function."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

#: An int or a list of them is int64, and a float is float32.
Constant = NDArray[Any] | np.generic | int | float | list[int]
Operand = ir.Value | Constant | None


class Reference(NamedTuple):
    """Stands for the value that a node gives one of its function's attributes."""

    name: str
    type: ir.AttributeType


class Builder(ABC):
    """Adds an operator for each call. One that it has added already is used again.

    Example: `op("Relu", op("Mul", x, 2.0))`, or `op("Concat", x, [1, 2], axis=0)`.
    """

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Sequence[ir.Value]] = {}

    @abstractmethod
    def _store(self, array: NDArray[Any]) -> ir.Value: ...

    @abstractmethod
    def _add(self, node: ir.Node) -> None: ...

    def constant(self, value: Constant) -> ir.Value:
        dtype = {float: np.float32, int: np.int64, list: np.int64}.get(type(value))
        return self._store(np.asarray(value, dtype, order="C"))

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.outputs(1, op_type, *operands, **attributes)[0]

    def outputs(
        self,
        count: int,
        op_type: str,
        *operands: Operand,
        name: str = "",
        domain: str = "",
        **attributes: Any,
    ) -> Sequence[ir.Value]:
        """Add an operator that has `count` outputs."""
        inputs = [x if isinstance(x, ir.Value | None) else self.constant(x) for x in operands]
        key = (op_type, name, repr(attributes), *inputs)
        if key not in self._made:
            given = {
                key: ir.RefAttr(key, *value) if isinstance(value, Reference) else value
                for key, value in attributes.items()
            }
            node = ir.node(
                op_type, inputs, given, domain=domain, name=name or None, num_outputs=count
            )
            self._add(node)
            self._made[key] = node.outputs
        return self._made[key]
