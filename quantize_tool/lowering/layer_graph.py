"""The frozen network as one graph, which passes rewrite and every target is written from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.decoder import CachedAttention, DecoderStep
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    DequantizeStep,
    LevelStep,
    MaxPool,
    Quantizer,
    QuantizeStep,
    Rounding,
)
from quantize_tool.formats.transformer import Attention, LayerNorm
from quantize_tool.graph.kept_ranges import Ranges
from quantize_tool.lowering import markers
from quantize_tool.lowering.lowering import Lowered

#: "model" is the order of axes that the PyTorch model has there.
AxisOrder = Literal["model", "channels_last"]


@dataclass(frozen=True)
class Tap:
    """Passes its input on. It marks the input of a quantizer that has no node of its own."""

    call: str


Step = (
    PackedLayer | LevelStep | Attention | LayerNorm | DecoderStep | Tap | Rounding | DequantizeStep
)
Kind = TypeVar(
    "Kind", PackedLayer, QuantizeStep, MaxPool, Attention, CachedAttention, LayerNorm, Tap
)


@dataclass(frozen=True)
class Edge:
    """What a value of the graph holds."""

    dtype: ir.DataType | None
    shape: ir.Shape | None
    layout: AxisOrder = "model"
    #: For levels: their kind, scale and zero point. None for any other value.
    quantizer: Quantizer | None = None


class LayerGraph:
    """An ONNX graph in which each node is a standard operator, or else stands for a `Step`.

    A layer's node takes its input and any residual, and gives its floats, its levels, or both in
    that order. Constants of steps are not in the graph until a target writes them.

        for node in graph.nodes:
            step, edges = graph.step(node), [graph.edge(value) for value in node.outputs]
    """

    def __init__(self, model: ir.Model, lowered: Lowered) -> None:
        """`model` is the translation of `lowered`, and becomes this graph's."""
        self.model = model
        self._steps: dict[ir.Node, Step] = {}
        self._channels_last: set[ir.Value] = set()
        self._quantizers: dict[ir.Value, Quantizer] = {}
        #: Of the convolutions' outputs, for a target that rounds them.
        self.ranges: Ranges = {}
        #: By layer name, its input's shape for the example, in the model's layout.
        self.example_shapes = {
            layer.name: shape
            for layer, shape in zip(lowered.layers, lowered.input_shapes, strict=True)
        }
        for node in model.graph:
            if node.domain == markers.DOMAIN and node.op_type == "Tap":
                grid = lowered.roundings.get(call := node.attributes["call"].as_string())
                self._steps[node] = Rounding(call, grid) if grid else Tap(call)
            elif node.domain == markers.DOMAIN:
                self._steps[node] = lowered.layers[node.attributes["index"].as_int()]

    @property
    def nodes(self) -> list[ir.Node]:
        """In an order in which they can run."""
        return list(self.model.graph)

    def step(self, node: ir.Node | None) -> Step | None:
        """None for a standard operator."""
        return self._steps.get(node) if node else None

    def steps(self, kind: type[Kind]) -> Iterator[tuple[ir.Node, Kind]]:
        """The nodes with one kind of step. Those that are removed on the way are left out."""
        for node in self.nodes:
            if isinstance(step := self.step(node), kind):
                yield node, step

    def edge(self, value: ir.Value) -> Edge:
        layout: AxisOrder = "channels_last" if value in self._channels_last else "model"
        return Edge(value.dtype, value.shape, layout, self._quantizers.get(value))

    def readers(self, value: ir.Value) -> list[ir.Node | None]:
        """One entry for each use. None stands for an output of the graph."""
        return [use.node for use in value.uses()] + [None] * value.is_graph_output()

    def sole_reader(self, value: ir.Value) -> ir.Node | None:
        """The node that reads the value, if nothing else does."""
        node, *others = self.readers(value) or [None]
        return None if others else node

    def only_reader(self, value: ir.Value, op_type: str) -> ir.Node | None:
        """The standard operator of that type, if nothing else reads the value."""
        node = self.sole_reader(value)
        return None if node is None else made_by(node.outputs[0], op_type)

    def add(
        self,
        before: ir.Node | None,
        what: Step | ir.Node,
        inputs: Sequence[ir.Value | None],
        *edges: Edge,
    ) -> Sequence[ir.Value]:
        """Insert a step, or a copy of a standard operator, and return its outputs.

        With no node to come before, it comes last.
        """
        if isinstance(what, ir.Node):
            node = ir.Node("", what.op_type, inputs, what.attributes.values())
        else:
            node = ir.Node(markers.DOMAIN, type(what).__name__, inputs, num_outputs=len(edges))
            self._steps[node] = what
        if before is None:
            self.model.graph.append(node)
        else:
            self.model.graph.insert_before(before, node)
        for value, edge in zip(node.outputs, edges, strict=True):
            value.shape = edge.shape
            if edge.dtype is not None:
                value.dtype = edge.dtype
            if edge.layout == "channels_last":
                self._channels_last.add(value)
            if edge.quantizer:
                self._quantizers[value] = edge.quantizer
        return node.outputs

    def operator(
        self, before: ir.Node | None, op_type: str, *operands: ir.Value | list[int] | float
    ) -> ir.Value:
        """Insert a standard operator without attributes. A list is int64, and a number float32."""
        arrays = (
            x if isinstance(x, ir.Value) else np.array(x, "i8" if isinstance(x, list) else "f4")
            for x in operands
        )
        inputs = [x if isinstance(x, ir.Value) else self.constant(ir.tensor(x)) for x in arrays]
        return self.add(before, ir.node(op_type, []), inputs, Edge(None, None))[0]

    def constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        graph = self.model.graph
        name = f"lowered{len(graph.initializers)}"
        graph.register_initializer(value := ir.val(name, const_value=tensor))
        return value

    def redirect(self, old: ir.Value, new: ir.Value) -> None:
        """Let everything that reads `old` read `new`."""
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def remove(self, *nodes: ir.Node) -> None:
        """Nothing else may still read their outputs."""
        self.model.graph.remove(nodes, safe=True)
        for node in nodes:
            self._steps.pop(node, None)

    def remove_unused(self) -> None:
        """Remove the nodes whose results nothing reads."""
        for node in reversed(self.nodes):
            if not any(self.readers(value) for value in node.outputs):
                self.remove(node)


def in_layout(edge: Edge, layout: AxisOrder) -> Edge:
    """The edge of an image once it is transposed to `layout`."""
    shape = edge.shape
    if shape is not None and layout != edge.layout:
        order = TO_CHANNELS_LAST if layout == "channels_last" else TO_CHANNELS_FIRST
        shape = ir.Shape([shape[axis] for axis in order])
    return Edge(edge.dtype, shape, layout, edge.quantizer)


def as_levels(edge: Edge, quantizer: Quantizer | None) -> Edge:
    """The edge of an image once it is quantized."""
    return Edge(
        ir.DataType.UINT8, in_layout(edge, "channels_last").shape, "channels_last", quantizer
    )


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The value's node, if that is the standard operator of that type."""
    node = None if value is None else value.producer()
    return node if node is not None and (node.domain, node.op_type) == ("", op_type) else None


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def numbers_of(value: ir.Value | None) -> list[Any] | None:
    """A constant's elements."""
    return None if (array := constant_of(value)) is None else list(array.ravel().tolist())


def sizes_of(value: ir.Value) -> list[Any]:
    """Numbers and named sizes. Empty if even the rank is unknown."""
    return list(value.shape or ())
