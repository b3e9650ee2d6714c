"""The bodies of the ONNX functions of a Linear as one product of whole numbers.

Its rows are `int8`, or in a decoder floats that are cut into digits. One token waits for its
weights, which then take one byte each in place of four.
"""

import math
from functools import partial

import numpy as np
from onnx_ir import DataType, Value

from quantize_tool.formats.builder import Builder
from quantize_tool.formats.codecs.codec import Width
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.whole_levels import SAFE_LEVEL, may_overflow
from quantize_tool.targets.function_builder import FunctionBuilder
from quantize_tool.targets.functions import finished, row_array, row_steps, whole_codes

_MIDDLE = 128
#: With 21, outlier channels put the logits of a model of 360M weights 3e-4 of their range off.
_FLOAT_BITS = 24


def has_whole_rows(layer: PackedLayer) -> bool:
    return (layer.kind, layer.input_kind) == ("Linear", "int8") and not layer.weight.has_two_scales


def has_unsigned_weights(layer: PackedLayer) -> bool:
    """onnxruntime's kernel for those is slower, but cannot overflow."""
    return has_whole_rows(layer) and may_overflow(layer, layer.weight.levels[-1])


def can_take_digits(layer: PackedLayer) -> bool:
    return (layer.kind, layer.input_kind) == ("Linear", "float") and not layer.weight.has_two_scales


def row_suffix(layer: PackedLayer) -> str:
    """Tells the functions of one variant apart. A type of version 1 has only one."""
    if layer.version == 1:
        return ""
    word = "_unsigned" if has_unsigned_weights(layer) else "_whole"
    word += str(_digit_bits(layer)) * (layer.input_kind == "float")
    return word + "_unbiased" * _lacks_bias(layer)


def _digit_bits(layer: PackedLayer) -> int:
    """Digits of 7 bits overflow no processor's product with signed weights."""
    return 8 if layer.weight.levels[-1] <= SAFE_LEVEL else 7


def _lacks_bias(layer: PackedLayer) -> bool:
    return layer.takes_half_floats and not np.any(layer.bias)


def row_layer_body(layer: PackedLayer, op: FunctionBuilder, x: Value, *_: Value) -> Value:
    if isinstance(codec := layer.weight.codec, Width):
        codes = codec.decode_transposed(op, op.inputs["packed"], op.read("weight_shape"))
    else:
        codes = op("Transpose", whole_codes(op, layer), perm=[1, 0])
    is_unsigned, scale = has_unsigned_weights(layer), row_array(op, layer, "positive_scale")
    name = "UnsignedColumns" if is_unsigned else "SignedColumns"
    weight = op.call(name, partial(_columns, is_unsigned), {}, codes=codes, scale=scale)
    if layer.input_kind == "float":
        bits = _digit_bits(layer)
        total = op.call(
            f"DigitProduct{bits}", partial(_digit_product, bits), {}, x=x, weight=weight
        )
    else:
        steps = op.call("RowSteps", _steps_or_nan, {}, x=x)
        whole = op.call("WholeNumbers", _whole_numbers, {}, x=op("Div", x, steps))
        total = op("Mul", op("MatMul", whole, weight), steps)
    if not _lacks_bias(layer):
        total = op("Add", total, row_array(op, layer, "bias"))
    # onnxruntime fuses an Add with a LayerNorm after it, into a kernel that is slower than both.
    return finished(op, layer, total, adding="Sum")


def _digit_product(bits: int, op: Builder, x: Value, weight: Value) -> Value:
    """x · weight. Each row becomes one for each digit, and its length takes any NaN across."""
    base, middle = 2**bits, 2 ** (bits - 1)
    places = (base ** np.arange(math.ceil(_FLOAT_BITS / bits))).astype(np.float32)
    # With this added, 0 has the middle digit in every place.
    origin = (middle / places).sum() / (middle - 1)
    length = op("ReduceL2", x, [-1])
    lifted = op("Unsqueeze", op("Add", op("Div", x, length), origin), [-2])
    whole = op("Cast", op("Mul", lifted, (middle - 1) * places[:, None]), to=DataType.INT32)
    digits = op("Cast", whole, to=DataType.UINT8)
    if bits < 8:  # The Cast keeps the lowest 8.
        digits = op("BitwiseAnd", digits, np.uint8(base - 1))
    rows = op("DequantizeLinear", digits, np.float32(1), np.uint8(middle))
    return op("Mul", op("MatMul", 1 / ((middle - 1) * places), op("MatMul", rows, weight)), length)


def _steps_or_nan(op: Builder, x: Value) -> Value:
    """Bytes hold no NaN, and a maximum may skip it. So a row's sum takes it to the row's step."""
    total = op("ReduceSum", x, [-1])
    return op("Add", row_steps(op, x), op("Sub", total, total))


def _whole_numbers(op: Builder, x: Value) -> Value:
    grid = np.float32(1), np.uint8(_MIDDLE)
    return op("DequantizeLinear", op("QuantizeLinear", x, *grid), *grid)


def _columns(is_unsigned: bool, op: Builder, codes: Value, scale: Value) -> Value:
    zero = np.uint8(_MIDDLE) if is_unsigned else np.int8(0)
    if is_unsigned:
        lifted = op("Add", op("Cast", codes, to=DataType.INT32), np.int32(_MIDDLE))
        codes = op("Cast", lifted, to=DataType.UINT8)
    return op("DequantizeLinear", codes, scale, op("Expand", zero, op("Shape", scale)), axis=1)
