"""The one way to write ONNX operators, in a graph or in the body of a function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.layers import DOMAIN_VERSION, OPSET, STANDARD_DOMAIN

#: An int or a list of them is int64, and a float is float32.
Constant = NDArray[Any] | np.generic | int | float | list[int]
Operand = ir.Value | Constant | None
#: Takes a builder and a function's inputs, and gives its output or outputs.
Body = Callable[..., ir.Value | Sequence[ir.Value]]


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


class FunctionBuilder(Builder):
    """Writes the body of one function, or of a branch in it."""

    def __init__(self, model: ir.Model, inputs: Sequence[str], attributes: Mapping[str, Any]):
        super().__init__()
        self.inputs = {name: ir.val(name) for name in inputs}
        self._attributes = {
            name: Reference(name, _type(value)) for name, value in attributes.items()
        }
        self._model = model
        self._nodes: list[ir.Node] = []
        #: Those of the branches too, whose names must not repeat the function's.
        self._all_nodes: list[ir.Node] = []

    def _store(self, array: NDArray[Any]) -> ir.Value:
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._made:
            self._add(node := ir.node("Constant", [], {"value": ir.tensor(array)}))
            self._made[key] = node.outputs
        return self._made[key][0]

    def _add(self, node: ir.Node) -> None:
        for number, value in enumerate(node.outputs):
            value.name = f"v{len(self._all_nodes)}" + "_" * number
        self._nodes.append(node)
        self._all_nodes.append(node)

    def references(self, *names: str, **renamed: str) -> dict[str, Any]:
        """Attributes for an operator that are the function's own, some under other names."""
        pairs = dict(zip(names, names, strict=True)) | renamed
        return {key: self._attributes[name] for key, name in pairs.items()}

    def read(self, attribute: str) -> ir.Value:
        """One of the function's attributes as a tensor."""
        reference = self._attributes[attribute]
        return self("Constant", **{f"value_{reference.type.name.lower()}": reference})

    def call(
        self, name: str, body: Body, attributes: Mapping[str, Any], /, **inputs: ir.Value
    ) -> ir.Value:
        """Call a helper function, which the file holds once however many others call it."""
        define(self._model, STANDARD_DOMAIN, name, list(inputs), attributes, body)
        return self(name, *inputs.values(), domain=STANDARD_DOMAIN, **attributes)

    def branch(self, name: str, body: Callable[[FunctionBuilder], ir.Value]) -> ir.Graph:
        """A subgraph for an If. It may use the values made so far."""
        inner = FunctionBuilder(self._model, [], self._attributes)
        inner._all_nodes = self._all_nodes
        return inner._graph([body(inner)], name=name)

    def _graph(self, outputs: Sequence[ir.Value], **fields: Any) -> ir.Graph:
        graph = ir.Graph(list(self.inputs.values()), outputs, nodes=self._nodes, **fields)
        for node in graph:
            node.name = None  # The graph has made one up, which would only take space.
        return graph


def define(
    model: ir.Model,
    domain: str,
    name: str,
    inputs: Sequence[str],
    attributes: Mapping[str, Any],
    body: Body,
    outputs: Sequence[str] = ("y",),
) -> None:
    """Add a function to the model, after the helpers that it calls, unless the model has it.

    `attributes` are those of any one node that calls the function. Only their types are kept.
    """
    if (domain, name, "") in model.functions:
        return
    model.graph.opset_imports[domain] = DOMAIN_VERSION
    op = FunctionBuilder(model, inputs, attributes)
    results = body(op, *op.inputs.values())
    results = [results] if isinstance(results, ir.Value) else results
    for value, output in zip(results, outputs, strict=True):
        value.name = output
    imports = {"": OPSET} | {node.domain: DOMAIN_VERSION for node in op._all_nodes if node.domain}
    for used, version in imports.items():
        model.graph.opset_imports.setdefault(used, version)
    graph = op._graph(results, opset_imports=imports)
    declared = [ir.Attr(*reference, None) for reference in op._attributes.values()]
    model.functions[domain, name, ""] = ir.Function(domain, name, graph=graph, attributes=declared)


def _type(value: Any) -> ir.AttributeType:
    typed = value if isinstance(value, Reference) else ir.convenience.convert_attribute("", value)
    return typed.type
