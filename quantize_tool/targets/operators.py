"""Spell out the steps of a LayerGraph as plain operators, for targets without our nodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.layers import TAP_SUFFIX, Activation, PackedLayer
from quantize_tool.lowering import markers
from quantize_tool.lowering.layer_graph import LayerGraph, Tap, inputs_of
from quantize_tool.targets.nodes import NodeWriter

Operand = ir.Value | NDArray[Any] | np.generic | None


class Operators:
    """Adds operators in front of the node being visited. One that exists already is used again.

    for node in (op := Operators(graph)).visit():
        op.replace(node, op("Relu", op("Mul", node.inputs[0], np.float32(2))))
    """

    def __init__(self, graph: LayerGraph) -> None:
        self.graph = graph
        self._constant = NodeWriter(graph.model).constant
        self._made: dict[tuple[Any, ...], ir.Value] = {}
        self._named: set[ir.Node] = set()

    def visit(self) -> Iterator[ir.Node]:
        """Each node in order. The caller replaces the layers; taps then become Identity nodes."""
        for node in self.graph.nodes:
            self._place = node
            yield node
            if isinstance(step := self.graph.step(node), Tap):
                name = f"{step.call}{TAP_SUFFIX}"
                self.replace(node, self("Identity", *inputs_of(node), name=name))
        target = self.graph.model.graph
        target.opset_imports.pop(markers.DOMAIN, None)
        for number, node in enumerate(target.all_nodes()):
            if node not in self._named:
                node.name = f"#{number}"

    def constant(self, array: NDArray[Any] | np.generic) -> ir.Value:
        return self._constant(np.asarray(array, order="C"))

    def __call__(
        self, op_type: str, *operands: Operand, name: str = "", domain: str = "", **attributes: Any
    ) -> ir.Value:
        inputs = [x if isinstance(x, ir.Value | None) else self.constant(x) for x in operands]
        key = (op_type, name, repr(attributes), *inputs)
        if key not in self._made:
            node = ir.node(op_type, inputs, attributes, domain=domain, name=name or None)
            self.graph.model.graph.insert_before(self._place, node)
            self._made[key] = node.outputs[0]
            if name:
                self._named.add(node)
        return self._made[key]

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
        self.graph.redirect(node.outputs[0], result)
        self.graph.remove(node)

    def product(self, layer: PackedLayer, x: ir.Value, *operands: Operand) -> ir.Value:
        """A MatMul with weights `[inputs, outputs]`, or a Conv, that has the layer's name."""
        if layer.kind == "Linear":
            return self("MatMul", x, *operands, name=layer.name)
        sizes = {"strides": layer.strides, "pads": layer.pads, "dilations": layer.dilations}
        geometry: dict[str, Any] = {key: list(values) for key, values in sizes.items()}
        geometry["kernel_shape"] = list(layer.weight_shape[2:])
        return self("Conv", x, *operands, name=layer.name, group=layer.group, **geometry)

    def activation(self, activation: Activation, x: ir.Value) -> ir.Value:
        """Those that freezing fuses; the others come only from passes for the kernels."""
        if activation == "relu6":
            return self("Clip", x, np.float32(0), np.float32(6))
        return x if activation == "none" else self({"relu": "Relu", "gelu": "Gelu"}[activation], x)

    def row_steps(self, x: ir.Value) -> ir.Value:
        """The step that spreads each row of a Linear's input over ±127."""
        peak = self("ReduceMax", self("Abs", x), integers([-1]))
        return self("Div", self("Max", peak, np.float32(1e-20)), np.float32(127))


def integers(values: Sequence[int]) -> NDArray[np.int64]:
    return np.array(values, np.int64)
