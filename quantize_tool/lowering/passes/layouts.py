"""Choose layouts: channels last for layers that take levels, and for the steps between them."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    DequantizeStep,
    ImageMean,
    MaxPool,
    PoolWindow,
    Quantizer,
    QuantizeStep,
    Rounding,
)
from quantize_tool.lowering.layer_graph import (
    Edge,
    LayerGraph,
    Step,
    as_levels,
    constant_of,
    in_layout,
    inputs_of,
)

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Max", "Min", "Neg", "Identity", "Clip"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
}


def put_channels_last(graph: LayerGraph, layers: Container[str]) -> None:
    """Make the named Conv2d layers take levels, each from a QuantizeStep step of its own.

    Each moved node is followed by a Transpose back, which goes again if all its readers move too.
    """
    _Mover(graph).run(layers)


def _last_axis(axis: int) -> int:
    return TO_CHANNELS_FIRST[axis]


class _Mover:
    def __init__(self, graph: LayerGraph) -> None:
        self.graph = graph
        #: By the result of each Transpose back, the same image with its channels last.
        self.twins: dict[ir.Value, ir.Value] = {}

    def run(self, layers: Container[str]) -> None:
        rules: dict[str, Callable[[ir.Node], ir.Value | None]] = {
            **dict.fromkeys(_ELEMENTWISE, self._elementwise),
            "Concat": self._concat,
            "BatchNormalization": self._batch_norm,
            "MaxPool": self._max_pool,
            "ReduceMean": self._mean,
        }
        for node in self.graph.nodes:
            step, moved = self.graph.step(node), None
            if isinstance(step, PackedLayer) and step.name in layers:
                moved = self._layer(node, step)
            elif isinstance(step, Rounding):
                (x,) = inputs_of(node)
                if x in self.twins or step.call in layers:
                    levels = self._levels(node, x, step.quantizer)
                    moved = self._add(node, DequantizeStep(step.call, step.quantizer), [levels])
            elif not node.domain and node.op_type in rules and len(node.outputs) == 1:
                follows = any(value in self.twins for value in node.inputs)
                moved = rules[node.op_type](node) if follows else None
            if moved is not None:
                self._replace(node, moved)
        for value in self.twins:
            if not self.graph.readers(value) and (transpose := value.producer()):
                self.graph.remove(transpose)

    def _replace(self, node: ir.Node, moved: ir.Value) -> None:
        result = moved
        if self.graph.edge(moved).layout == "channels_last":
            result = self._transposed(node, moved)
            self.twins[result] = moved
        self.graph.redirect(node.outputs[0], result)
        self.graph.remove(node)

    def _transposed(self, before: ir.Node, value: ir.Value) -> ir.Value:
        edge = self.graph.edge(value)
        is_last = edge.layout == "channels_last"
        perm = TO_CHANNELS_FIRST if is_last else TO_CHANNELS_LAST
        other = in_layout(edge, "model" if is_last else "channels_last")
        return self.graph.add(before, ir.node("Transpose", [], {"perm": perm}), [value], other)[0]

    def _add(self, node: ir.Node, what: Step | ir.Node, inputs: list[ir.Value]) -> ir.Value:
        """Something with the node's shape, but for its layout."""
        edge = in_layout(self.graph.edge(node.outputs[0]), "channels_last")
        return self.graph.add(node, what, inputs, edge)[0]

    def _layer(self, node: ir.Node, layer: PackedLayer) -> ir.Value:
        x, *residual = inputs_of(node)
        operands = [self._levels(node, x, layer.input_quantizer)]
        for value in residual:
            if quantizer := layer.residual_quantizer:
                operands.append(self._levels(node, value, quantizer))
            else:
                operands.append(self.twins.get(value) or self._transposed(node, value))
        return self._add(node, replace(layer, takes_levels=True), operands)

    def _levels(self, before: ir.Node, x: ir.Value, quantizer: Quantizer) -> ir.Value:
        source = self.twins.get(x, x)
        edge = as_levels(self.graph.edge(source), quantizer)
        return self.graph.add(before, QuantizeStep(quantizer, source is x), [source], edge)[0]

    def _per_channel(self, array: NDArray[Any]) -> ir.Value:
        image = array.reshape((1,) * (4 - array.ndim) + array.shape)
        return self.graph.constant(ir.tensor(image.transpose(TO_CHANNELS_LAST).copy()))

    def _elementwise(self, node: ir.Node) -> ir.Value | None:
        constants = {v: constant_of(v) for v in inputs_of(node) if v not in self.twins}
        if None in node.inputs or any(c is None or c.ndim > 4 for c in constants.values()):
            return None
        moved = {
            v: self._per_channel(c) for v, c in constants.items() if c is not None and c.size > 1
        }
        inputs = [self.twins.get(value) or moved.get(value, value) for value in inputs_of(node)]
        return self._add(node, node, inputs)

    def _concat(self, node: ir.Node) -> ir.Value | None:
        if any(value not in self.twins for value in node.inputs):
            return None
        concat = ir.node("Concat", [], {"axis": _last_axis(node.attributes["axis"].as_int())})
        return self._add(node, concat, [self.twins[value] for value in inputs_of(node)])

    def _batch_norm(self, node: ir.Node) -> ir.Value | None:
        x, *others = inputs_of(node)
        arrays = [array.astype(float) for v in others if (array := constant_of(v)) is not None]
        if len(arrays) != 4:
            return None
        weight, bias, mean, variance = arrays
        gain = weight / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        result = self.twins[x]
        for operator, array in {"Mul": gain, "Add": bias - mean * gain}.items():
            constant = self.graph.constant(ir.tensor(array.astype(np.float32)))
            result = self._add(node, ir.node(operator, []), [result, constant])
        return result

    def _max_pool(self, node: ir.Node) -> ir.Value | None:
        named = node.attributes
        pooling = PoolWindow(
            tuple(named["kernel_shape"].as_ints()),
            tuple(named.get_ints("strides", (1, 1))),
            tuple(named.get_ints("pads", (0,) * 4)),
            named.get_int("ceil_mode", 0),
        )
        is_plain = set(named.get_ints("dilations", (1,))) == {1}
        if not is_plain or named.get_string("auto_pad", "NOTSET") != "NOTSET":
            return None
        # Versions of onnxruntime disagree on a last window that lies wholly on padding.
        for axis, (size, stride) in enumerate(
            zip(pooling.pool_shape, pooling.pool_strides, strict=True)
        ):
            if pooling.pool_pads[2 + axis] + pooling.ceil_mode * (stride - 1) >= size:
                return None
        return self._add(node, MaxPool(pooling), [self.twins[inputs_of(node)[0]]])

    def _mean(self, node: ir.Node) -> ir.Value | None:
        x, *given = inputs_of(node)
        axes = constant_of(given[0]) if given else None
        if axes is None or sorted(axes % 4) != [2, 3]:
            return None
        if node.attributes.get_int("keepdims", 1):
            return self._add(node, ImageMean(), [self.twins[x]])
        result = self.graph.edge(node.outputs[0])
        shape = result.shape and ir.Shape([result.shape[0], 1, 1, result.shape[1]])
        edge = Edge(result.dtype, shape, "channels_last")
        means = self.graph.add(node, ImageMean(), [self.twins[x]], edge)
        return self.graph.add(node, ir.node("Flatten", []), means, result)[0]
