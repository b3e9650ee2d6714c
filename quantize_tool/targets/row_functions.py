"""The body of the ONNX function of a Linear on `int8` rows, as one product of whole numbers."""

from functools import partial

import numpy as np
from onnx_ir import DataType, Value

from quantize_tool.formats.builder import Builder
from quantize_tool.formats.codecs.codec import Width
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.whole_levels import may_overflow
from quantize_tool.targets.function_builder import FunctionBuilder
from quantize_tool.targets.functions import finished, row_array, row_steps, whole_codes

_MIDDLE = 128


def has_whole_rows(layer: PackedLayer) -> bool:
    return (layer.kind, layer.input_kind) == ("Linear", "int8") and not layer.weight.has_two_scales


def has_unsigned_weights(layer: PackedLayer) -> bool:
    """onnxruntime's kernel for those is slower, but cannot overflow."""
    return has_whole_rows(layer) and may_overflow(layer, layer.weight.levels[-1])


def row_layer_body(layer: PackedLayer, op: FunctionBuilder, x: Value, *_: Value) -> Value:
    steps = op.call("RowSteps", _steps_or_nan, {}, x=x)
    whole = op.call("WholeNumbers", _whole_numbers, {}, x=op("Div", x, steps))
    if isinstance(codec := layer.weight.codec, Width):
        codes = codec.decode_transposed(op, op.inputs["packed"], op.read("weight_shape"))
    else:
        codes = op("Transpose", whole_codes(op, layer), perm=[1, 0])
    is_unsigned, scale = has_unsigned_weights(layer), row_array(op, layer, "positive_scale")
    name = "UnsignedColumns" if is_unsigned else "SignedColumns"
    weight = op.call(name, partial(_columns, is_unsigned), {}, codes=codes, scale=scale)
    product = op("Mul", op("MatMul", whole, weight), steps)
    # onnxruntime fuses an Add with a LayerNorm after it, into a kernel that is slower than both.
    return finished(op, layer, op("Add", product, row_array(op, layer, "bias")), adding="Sum")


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
