"""Define an ONNX function of a model, and the helpers that it calls, with a builder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.builder import Builder, Reference
from quantize_tool.formats.layers import DOMAIN_VERSION, OPSET, STANDARD_DOMAIN

#: Takes a builder and a function's inputs, and gives its output or outputs.
Body = Callable[..., ir.Value | Sequence[ir.Value]]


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
