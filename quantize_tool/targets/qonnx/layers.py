"""Each layer as a product of whole numbers, followed by its real scale and its bias."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common

from quantize_tool.formats.layers import TAP_SUFFIX, PackedLayer
from quantize_tool.formats.levels import INPUT_LEVELS
from quantize_tool.formats.whole_levels import levels_of
from quantize_tool.lowering.layer_graph import LayerGraph, constant_of, inputs_of
from quantize_tool.support.errors import InputError
from quantize_tool.targets.functions import activate, row_steps
from quantize_tool.targets.operators import Operators
from quantize_tool.targets.qonnx.inputs import Inputs, is_padded
from quantize_tool.targets.qonnx.means import mean_as_convolution
from quantize_tool.targets.qonnx.nodes import affine, define_functions, quant, scaled
from quantize_tool.targets.qonnx.weights import WEIGHT_SUFFIX, integer_weights

_TURNED = ("Conv", "BatchNormalization", "MaxPool")
_MOST_WEIGHTS = 500_000_000
#: Of a layer's largest gain. A threshold on the sums of a fainter channel may overflow in hls4ml.
_FAINT = 1e-3


def write(graph: LayerGraph) -> None:
    _check_size(graph)
    _QonnxWriter(graph).run()
    define_functions(graph.model)


def _check_size(graph: LayerGraph) -> None:
    weights = 0
    for _, layer in graph.steps(PackedLayer):
        if (weights := weights + math.prod(layer.weight_shape)) > _MOST_WEIGHTS:
            raise InputError(
                f"The qonnx target cannot hold layer {layer.name}: it stores weights as floats, "
                "and with this layer they pass the 2 GB that the qonnx package can load. Use the "
                "standard target."
            )


def fix_shapes(model: ir.Model) -> None:
    """Record the shape of every value, as the tools need, or refuse the model."""
    onnx_ir.passes.common.ShapeInferencePass(strict_mode=False)(model)
    place = "before the first layer"
    for node in model.graph:
        if node.op_type in ("Conv", "MatMul") and not str(node.name).startswith("#"):
            place = f"after layer {node.name}"
        shapes = (value.shape for value in node.outputs if value.name)
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            reason = "is control flow"
        elif any(shape is None or not shape.is_static() for shape in shapes):
            reason = "gives a shape that depends on the data"
        else:
            continue
        raise InputError(
            f"The qonnx target cannot hold the {node.op_type} {place}: it {reason}, and a "
            "circuit is fixed. Leave that step to the host, or use the standard target."
        )


class _QonnxWriter:
    def __init__(self, graph: LayerGraph) -> None:
        self._graph, self._op = graph, Operators(graph)
        self._inputs = Inputs(self._op)
        #: By a value and a scale, its levels, which a shortcut reads again.
        self._rounded: dict[tuple[ir.Value, float], ir.Value] = {}

    def run(self) -> None:
        for node in self._op.visit():
            if isinstance(layer := self._graph.step(node), PackedLayer):
                self._op.replace(node, self._layer(node, layer, *inputs_of(node)))
            elif result := self._rewritten(node):
                self._op.replace(node, result)
        self._graph.remove_unused()
        if any(node.op_type == "Conv" for node in self._graph.nodes):
            self._part_branches()

    def _part_branches(self) -> None:
        """Begin each branch from an image with a node that qonnx can turn channels-last.

        qonnx moves its Transpose past any other kind, and so takes it from the other branches.
        Both tools drop a BatchNormalization that changes nothing.
        """
        for node in self._op.visit():
            for place, x in enumerate(node.inputs if node.op_type not in _TURNED else ()):
                if x is None or x.dtype != ir.DataType.FLOAT or x.is_initializer():
                    continue
                shape = list(x.shape or ())
                if len(x.uses()) > 1 and len(shape) in (3, 4) and isinstance(shape[1], int):
                    own = affine(self._op, x, np.ones(shape[1]), 0, False, f"{node.name}#{place}")
                    node.replace_input_with(place, own)

    def _layer(
        self,
        node: ir.Node,
        layer: PackedLayer,
        x: ir.Value | None = None,
        residual: ir.Value | None = None,
    ) -> ir.Value:
        op, (whole, gain) = self._op, integer_weights(layer)
        weight = quant(op, whole, _weight_levels(layer), f"{layer.name}{WEIGHT_SUFFIX}")
        if x is None:
            return op("Mul", weight, gain[:, None])
        if layer.kind == "Embedding":
            return op("Mul", op("Gather", weight, x), op("Gather", gain[:, None], x))
        assert layer.bias is not None
        last = layer.kind == "Linear" and len(self._graph.example_shapes[layer.name]) != 2
        bias, steps = layer.bias.astype(np.float64), None
        if layer.input_scale is not None:
            levels = self._inputs.levels(layer, x, last)
            self._rounded[x, float(layer.input_scale)], x = levels.value, levels.value
            sums = (whole.T if layer.kind == "Linear" else whole).reshape(len(gain), -1).sum(1)
            gain = gain * np.float32(levels.unit)
            bias += levels.offset * gain.astype(np.float64) * sums
        elif layer.input_kind == "int8":
            steps = row_steps(op, op("Identity", x, name=f"{layer.name}{TAP_SUFFIX}"))
            x = quant(op, op("Div", x, steps), INPUT_LEVELS["int8"])
        total = op.product(layer, x, weight)
        if steps is not None:
            total = op("Mul", total, steps)
        total = affine(op, total, gain, bias, last)
        if gain.min() > _FAINT * gain.max():
            self._inputs.rising.add(total)
        if residual is not None:
            if scale := layer.residual_scale:
                residual = scaled(op, self._rounded[residual, scale], residual, scale)
            total = op("Add", total, residual)
        if layer.activation in ("relu", "relu6"):
            return self._rectified(total, 6 if layer.activation == "relu6" else math.inf, node)
        return activate(op, layer.activation, total)

    def _rectified(self, x: ir.Value, ceiling: float, node: ir.Node) -> ir.Value:
        """The node's result, from Relu nodes alone, as hls4ml has no Clip."""
        op, y = self._op, self._op("Relu", x)
        x.type, x.shape = node.outputs[0].type, node.outputs[0].shape
        if ceiling < math.inf:
            room = op("Relu", scaled(op, y, node.outputs[0], -1, ceiling))
            y = scaled(op, room, node.outputs[0], -1, ceiling)
        self._inputs.rectified[y] = x, ceiling
        return y

    def _rewritten(self, node: ir.Node) -> ir.Value | None:
        """A standard operator in another form, if the tools need one."""
        operands = inputs_of(node)
        if not operands or operands[0].dtype != ir.DataType.FLOAT:
            return None
        if node.op_type == "Relu":
            return self._rectified(operands[0], math.inf, node)
        if node.op_type == "Clip" and list(map(constant_of, operands[1:])) == [0, 6]:
            return self._rectified(operands[0], 6, node)
        shape = node.outputs[0].shape
        if node.op_type in ("Squeeze", "Unsqueeze") and shape is not None and shape.is_static():
            # hls4ml has neither, and FINN drops one that is next to a BatchNormalization.
            return self._op("Reshape", operands[0], list(shape.numpy()))
        is_pool = node.op_type == "MaxPool" and not any(map(self._graph.readers, node.outputs[1:]))
        if is_pool and is_padded(node) and operands[0] in self._inputs.rectified:
            # hls4ml pads a maximum rightly only while its numbers have a sign.
            x, ceiling = self._inputs.rectified[operands[0]]
            attributes: dict[str, Any] = dict(node.attributes)
            return self._rectified(self._op("MaxPool", x, **attributes), ceiling, node)
        return mean_as_convolution(self._op, node)


def _weight_levels(layer: PackedLayer) -> range:
    top = layer.weight.codec.top * int(np.abs(levels_of(layer).factors).max())
    top = 2 ** top.bit_length() - 1
    return range(-1, 2, 2) if layer.encoding == "binary" and top == 1 else range(-top, top + 1)
