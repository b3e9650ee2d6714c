"""The quantizing and scaling nodes of a `qonnx` file."""

import math

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from quantize_tool.formats.qonnx import QONNX_DOMAIN
from quantize_tool.targets.functions import function
from quantize_tool.targets.operators import Operand, Operators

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


def define_functions(model: ir.Model) -> None:
    model.graph.opset_imports[QONNX_DOMAIN] = 1
    for name in sorted(_FUNCTIONS.keys() & {node.op_type for node in model.graph}):
        inputs, attributes, body = _FUNCTIONS[name]
        proto = function(QONNX_DOMAIN, name, inputs, attributes, [body])
        del proto.opset_import[1:]
        model.functions[QONNX_DOMAIN, name, ""] = ir.serde.deserialize_function(proto)


def quant(op: Operators, x: Operand, levels: range, name: str = "") -> ir.Value:
    """The nearest of `levels`: ±1, all values of some bits, or all but the lowest."""
    one = np.float32(1)
    if levels.step == 2:
        return op("BipolarQuant", x, one, name=name, domain=QONNX_DOMAIN)
    is_signed, bits = levels[0] < 0, math.ceil(math.log2(len(levels)))
    if not is_signed:
        # FINN takes an unsigned Quant only from a Relu, which it then deletes.
        x = op("Relu", x)
    # Neither tool takes an unsigned range without its last value, so 8 bits gain a 256th level.
    flags = {"signed": int(is_signed), "narrow": int(is_signed and len(levels) < 2**bits)}
    constants = one, np.float32(0), np.float32(bits)
    return op(
        "Quant", x, *constants, name=name, domain=QONNX_DOMAIN, rounding_mode="ROUND", **flags
    )


def affine(
    op: Operators, x: ir.Value, gain: ArrayLike, shift: ArrayLike, last: bool, name: str = ""
) -> ir.Value:
    """With a gain and a shift for each channel: on axis 1, or else on the `last`.

    hls4ml moves a Mul or an Add past a sum even if other nodes read it, but no BatchNormalization.
    """
    gain, shift = np.broadcast_arrays(np.asarray(gain, "f4"), np.asarray(shift, "f4"))
    if last:
        return op("Add", op("Mul", x, gain), shift)
    statistics = np.zeros_like(gain), np.ones_like(gain)
    return op("BatchNormalization", x, gain, shift, *statistics, name=name, epsilon=0.0)


def scaled(op: Operators, x: ir.Value, like: ir.Value, gain: float, shift: float = 0) -> ir.Value:
    """With one gain and one shift. x has the shape of `like`."""
    shape = list(like.shape or ())
    channels = shape[1] if len(shape) in (2, 3, 4) and isinstance(shape[1], int) else ()
    return affine(op, x, np.full(channels, gain), shift, last=not channels)
