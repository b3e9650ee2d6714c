"""The `qonnx` target: Quant and BipolarQuant nodes with fixed shapes, for FINN and hls4ml.

Weights are whole numbers with a scale of one, and their real scale follows the product, where
those tools expect a BatchNorm. No zero point is used, as FINN takes none.
"""

import math

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common
from numpy.typing import NDArray

from quantize_tool.formats.layers import TAP_SUFFIX, Floats, PackedLayer
from quantize_tool.formats.levels import INPUT_LEVELS
from quantize_tool.formats.qonnx import QONNX_DOMAIN, WEIGHT_SUFFIX, integer_weights
from quantize_tool.formats.whole_levels import levels_of
from quantize_tool.lowering.layer_graph import LayerGraph, inputs_of
from quantize_tool.support.errors import InputError
from quantize_tool.targets.functions import function
from quantize_tool.targets.operators import Operand, Operators

#: By a value and a scale, the result of its Quant node, which a shortcut reads again.
_Rounded = dict[tuple[ir.Value, float], ir.Value]
_MOST_WEIGHTS = 500_000_000
#: Our definitions of the two operators, with which any onnxruntime runs the file too.
_FUNCTIONS = {
    "BipolarQuant": (
        ["x", "scale"],
        [],
        """zero = Constant<value_float = 0.0>()
        is_negative = Less(x, zero)
        below = Neg(scale)
        y = Where(is_negative, below, scale)""",
    ),
    "Quant": (
        ["x", "scale", "zero_point", "bits"],
        ["signed", "narrow", "rounding_mode"],
        """signed_flag = Constant<value_int: int = @signed>()
        narrow_flag = Constant<value_int: int = @narrow>()
        is_signed = Cast<to = 1>(signed_flag)
        is_narrow = Cast<to = 1>(narrow_flag)
        one = Constant<value_float = 1.0>()
        two = Constant<value_float = 2.0>()
        magnitude_bits = Sub(bits, is_signed)
        count = Pow(two, magnitude_bits)
        lowest = Sub(is_narrow, count)
        least = Mul(lowest, is_signed)
        is_unsigned = Sub(one, is_signed)
        spare = Mul(is_narrow, is_unsigned)
        highest = Sub(count, one)
        most = Sub(highest, spare)
        ratio = Div(x, scale)
        shifted = Add(ratio, zero_point)
        clipped = Clip(shifted, least, most)
        level = Round(clipped)
        centred = Sub(level, zero_point)
        y = Mul(centred, scale)""",
    ),
}


def write(graph: LayerGraph) -> None:
    _check_size(graph)
    op = Operators(graph)
    rounded: _Rounded = {}
    for node in op.visit():
        if isinstance(layer := graph.step(node), PackedLayer):
            op.replace(node, _layer(op, rounded, layer, *inputs_of(node)))
        elif node.op_type == "ReduceMean" and (pooled := _as_pooling(op, node)):
            op.replace(node, pooled)
    model = graph.model
    model.graph.opset_imports[QONNX_DOMAIN] = 1
    for name in sorted(_FUNCTIONS.keys() & {node.op_type for node in model.graph}):
        inputs, attributes, body = _FUNCTIONS[name]
        proto = function(QONNX_DOMAIN, name, inputs, attributes, [body])
        del proto.opset_import[1:]
        model.functions[QONNX_DOMAIN, name, ""] = ir.serde.deserialize_function(proto)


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


def _quant(op: Operators, x: Operand, levels: range, scale: float, name: str) -> ir.Value:
    """`scale` times the nearest of `levels`: all values of some bits, or all but the lowest."""
    if levels.step == 2:
        return op("BipolarQuant", x, np.float32(scale), name=name, domain=QONNX_DOMAIN)
    bits = math.ceil(math.log2(len(levels)))
    constants = np.float32(scale), np.float32(0), np.float32(bits)
    flags = {"signed": int(levels[0] < 0), "narrow": int(len(levels) < 2**bits)}
    return op(
        "Quant", x, *constants, name=name, domain=QONNX_DOMAIN, rounding_mode="ROUND", **flags
    )


def _weight(op: Operators, layer: PackedLayer, whole: NDArray[np.float32]) -> ir.Value:
    top = layer.format.levels[-1] * int(np.abs(levels_of(layer).factors).max())
    top = 2 ** top.bit_length() - 1
    is_bipolar = layer.encoding == "binary" and top == 1
    levels = range(-1, 2, 2) if is_bipolar else range(-top, top + 1)
    return _quant(op, whole, levels, 1, f"{layer.name}{WEIGHT_SUFFIX}")


def _layer(
    op: Operators,
    rounded: _Rounded,
    layer: PackedLayer,
    x: ir.Value | None = None,
    residual: ir.Value | None = None,
) -> ir.Value:
    whole, gain = integer_weights(layer)
    weight = _weight(op, layer, whole)
    if x is None:
        return op("Mul", weight, gain[:, None])
    if layer.kind == "Embedding":
        return op("Mul", op("Gather", weight, x), op("Gather", gain[:, None], x))
    assert layer.bias is not None
    bias, steps = layer.bias.astype(np.float64), None
    if layer.input_scale is not None:
        key = x, float(layer.input_scale)
        x, unit, offset = _input(op, layer, x)
        rounded[key] = x
        sums = (whole.T if layer.kind == "Linear" else whole).reshape(len(gain), -1).sum(1)
        bias, gain = bias + offset * gain.astype(np.float64) * sums, gain * np.float32(unit)
    elif layer.input_kind == "int8":
        steps = op.row_steps(op("Identity", x, name=f"{layer.name}{TAP_SUFFIX}"))
        x = _quant(op, op("Div", x, steps), INPUT_LEVELS["int8"], 1, "")
    total = op.product(layer, x, weight)
    if steps is not None:
        total = op("Mul", total, steps)
    total = _affine(op, layer, total, gain, bias.astype(np.float32))
    if residual is not None:
        added = rounded[residual, layer.residual_scale] if layer.residual_scale else residual
        total = op("Add", total, added)
    return op.activation(layer.activation, total)


def _affine(
    op: Operators, layer: PackedLayer, x: ir.Value, gain: Floats, shift: Floats
) -> ir.Value:
    """For each channel. On an image, hls4ml takes that only as a BatchNormalization."""
    if layer.kind == "Linear":
        return op("Add", x if (gain == 1).all() else op("Mul", x, gain), shift)
    statistics = np.zeros_like(gain), np.ones_like(gain)
    return op("BatchNormalization", x, gain, shift, *statistics, epsilon=0.0)


def _input(op: Operators, layer: PackedLayer, x: ir.Value) -> tuple[ir.Value, float, float]:
    """The quantized input `q`, and the `unit` and `offset` of the model's `unit * q + offset`."""
    assert layer.input_scale is not None
    levels, scale = INPUT_LEVELS[layer.input_kind], float(layer.input_scale)
    name = f"{layer.name}{TAP_SUFFIX}"
    if layer.thresholds is None:
        # Neither tool takes an unsigned range without its last value, so 8 bits gain a 256th level.
        whole = range(2 ** len(levels[1:]).bit_length()) if layer.zero_point else levels
        return _quant(op, x, whole, scale, name), 1, 0
    centre = layer.thresholds.mean(0)
    gain = np.full_like(centre, 1 / scale if layer.input_kind == "ternary" else 1)
    q = _quant(op, _affine(op, layer, x, gain, -centre * gain), levels, 1, name)
    if layer.zero_point and any(layer.pads):
        # The border must stand for the lowest level, so that level has to be zero itself.
        return op("Add", q, np.float32(-layer.zero_point)), scale, 0
    return q, scale, -layer.zero_point * scale


def _as_pooling(op: Operators, node: ir.Node) -> ir.Value | None:
    """A mean over a whole image as the operator by which the tools know it."""
    x, *rest = inputs_of(node)
    axes = ir.convenience.get_const_tensor(rest[0]) if rest else None
    if axes is None or x.shape is None or (rank := len(x.shape)) < 3:
        return None
    if sorted(axes.numpy() % rank) != list(range(2, rank)):
        return None
    pooled = op("GlobalAveragePool", x)
    return pooled if node.attributes.get_int("keepdims", 1) else op("Flatten", pooled, axis=1)
