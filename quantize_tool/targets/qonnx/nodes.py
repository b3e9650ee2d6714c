"""The quantizing and scaling nodes of a `qonnx` file."""

import math

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from quantize_tool.formats.builder import Operand
from quantize_tool.targets.function_builder import FunctionBuilder, define
from quantize_tool.targets.operators import Operators
from quantize_tool.targets.qonnx.weights import QONNX_DOMAIN


def _bipolar_body(op: FunctionBuilder, x: ir.Value, scale: ir.Value) -> ir.Value:
    return op("Where", op("Less", x, 0.0), op("Neg", scale), scale)


def _quant_body(
    op: FunctionBuilder, x: ir.Value, scale: ir.Value, zero_point: ir.Value, bits: ir.Value
) -> ir.Value:
    signed, narrow = (op("Cast", op.read(n), to=ir.DataType.FLOAT) for n in ("signed", "narrow"))
    count = op("Pow", 2.0, op("Sub", bits, signed))
    least = op("Mul", op("Sub", narrow, count), signed)
    spare = op("Mul", narrow, op("Sub", 1.0, signed))
    most = op("Sub", op("Sub", count, 1.0), spare)
    level = op("Round", op("Clip", op("Add", op("Div", x, scale), zero_point), least, most))
    return op("Mul", op("Sub", level, zero_point), scale)


def define_functions(model: ir.Model) -> None:
    """Define the two operators in standard ones, so that any onnxruntime runs the file too."""
    model.graph.opset_imports[QONNX_DOMAIN] = 1
    used = {node.op_type for node in model.graph}
    if "BipolarQuant" in used:
        define(model, QONNX_DOMAIN, "BipolarQuant", ["x", "scale"], {}, _bipolar_body)
    if "Quant" in used:
        attributes = {"signed": 1, "narrow": 1, "rounding_mode": "ROUND"}
        inputs = ["x", "scale", "zero_point", "bits"]
        define(model, QONNX_DOMAIN, "Quant", inputs, attributes, _quant_body)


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
