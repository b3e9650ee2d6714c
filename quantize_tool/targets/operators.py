"""Spell out the steps of a LayerGraph as plain operators, for targets without our nodes."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.builder import Builder, Operand
from quantize_tool.formats.layers import TAP_SUFFIX, PackedLayer
from quantize_tool.lowering import markers
from quantize_tool.lowering.layer_graph import LayerGraph, Tap, inputs_of
from quantize_tool.targets.nodes import NodeWriter


class Operators(Builder):
    """Adds operators to a graph, in front of the node being visited.

    for node in (op := Operators(graph)).visit():
        op.replace(node, op("Relu", op("Mul", node.inputs[0], 2.0)))
    """

    def __init__(self, graph: LayerGraph) -> None:
        super().__init__()
        self.graph = graph
        self._constant = NodeWriter(graph.model).constant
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

    def _store(self, array: NDArray[Any]) -> ir.Value:
        return self._constant(array)

    def _add(self, node: ir.Node) -> None:
        if node.name:
            self._named.add(node)
        self.graph.model.graph.insert_before(self._place, node)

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
