"""The bodies of the ONNX functions of the nodes on bytes.

They are the QDQ form, which runtimes fuse into their own int8 kernels. The Transposes round each
cancel against those of its neighbours.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from quantize_tool.formats.builder import Builder
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    Quantizer,
)
from quantize_tool.formats.whole_levels import largest_whole, may_overflow
from quantize_tool.targets.function_builder import FunctionBuilder
from quantize_tool.targets.functions import activate, biased_product, row_array, whole_codes
from quantize_tool.targets.level_functions import pool_window

#: The codes in the order in which a Gather finds them, as a negative index counts from the end.
_CODES = np.concatenate([np.arange(128), np.arange(-128, 0)]).astype(np.int8)


def function_suffix(layer: PackedLayer) -> str:
    """What tells apart the functions of layers of one variant."""
    quantizer = layer.output if layer.takes_levels else layer.input_quantizer
    is_clipped = quantizer is not None and quantizer.kind == "uint6"
    return "_six" * is_clipped + "_whole" * bool(layer.factors) + "_unsigned" * _overflows(layer)


def _overflows(layer: PackedLayer) -> bool:
    return bool(layer.factors) and may_overflow(layer, largest_whole(layer))


def quantize_body(op: FunctionBuilder, x: Value, scale: Value) -> Value:
    found = _to_bytes(op, x, scale, "output_zero_point", "output_levels")
    return op("Transpose", found, **op.references("perm"))


def rounding_body(quantizer: Quantizer, op: FunctionBuilder, x: Value, scale: Value) -> Value:
    levels = "output_levels" if quantizer.kind == "uint6" else None
    return _to_bytes(op, x, scale, "output_zero_point", levels)


def dequantize_body(op: FunctionBuilder, x: Value, scale: Value) -> Value:
    return _from_bytes(op, x, scale, "zero_point")


def byte_layer_body(
    layer: PackedLayer, op: FunctionBuilder, x: Value, *_: Value
) -> Sequence[Value]:
    """A convolution on bytes. Only one that takes them as such has its channels last."""
    first, last = (
        partial(op, "Transpose", perm=perm) if layer.takes_levels else lambda x: x
        for perm in (TO_CHANNELS_FIRST, TO_CHANNELS_LAST)
    )
    scale = op.inputs["input_scale"]
    if not layer.takes_levels:
        levels = "input_levels" if layer.input_kind == "uint6" else None
        x = _to_bytes(op, x, scale, "zero_point", levels)
    q = _from_bytes(op, first(x), scale, "zero_point")
    if layer.factors:
        total = _whole_product(op, layer, q)
    else:
        total = biased_product(op, layer, kept_in_float(op, q))
    if layer.sum_scale:
        step = op.read("sum_scale")
        total = _from_bytes(
            op, _to_bytes(op, total, step, "sum_zero_point"), step, "sum_zero_point"
        )
    if layer.has_residual:
        added = first(op.inputs["residual"])
        if layer.residual_scale:
            added = _from_bytes(op, added, op.read("residual_scale"), "residual_zero_point")
        total = op("Add", total, added)
    if layer.activation == "silu" and layer.sum_scale:
        # Else onnxruntime dequantizes the sum for each of its two readers, and does not fuse them.
        total = kept_in_float(op, total)
    result = activate(op, layer.activation, total)
    if layer.output:
        levels = "output_levels" if layer.output.kind == "uint6" else None
        result = _to_bytes(op, result, op.inputs["rule"], "output_zero_point", levels)
    if layer.pooling:
        result = op("MaxPool", result, **pool_window(op))
    return [last(result)]


def kept_in_float(op: Builder, x: Value) -> Value:
    """The same values. Between two roundings, onnxruntime would else round a product's weights."""
    return op("Max", x, np.float32(-np.inf))


def _whole_product(op: FunctionBuilder, layer: PackedLayer, q: Value) -> Value:
    is_unsigned, factors = _overflows(layer), op.references("factors")
    weight = op.call(
        "UnsignedWeight" if is_unsigned else "SignedWeight",
        partial(_whole_weight, is_unsigned),
        factors,
        codes=op("Reshape", whole_codes(op, layer), op.read("weight_shape")),
        scale=row_array(op, layer, "positive_scale"),
    )
    bias = op.call(
        "WholeBias",
        _whole_bias,
        factors,
        bias=row_array(op, layer, "bias"),
        scale=row_array(op, layer, "positive_scale"),
        input_scale=op.inputs["input_scale"],
    )
    return op("Conv", q, weight, bias, **op.references("strides", "pads", "dilations", "group"))


def _factor(op: FunctionBuilder, number: int) -> Value:
    return op("Gather", op("Cast", op.read("factors"), to=DataType.FLOAT), number)


def _whole_weight(is_unsigned: bool, op: FunctionBuilder, codes: Value, scale: Value) -> Value:
    dtype, zero = (DataType.UINT8, 128.0) if is_unsigned else (DataType.INT8, 0.0)
    every = op("Cast", _CODES, to=DataType.FLOAT)
    whole = op(
        "Mul", every, op("Where", op("Greater", every, 0.0), *(_factor(op, n) for n in (0, 1)))
    )
    table = op("Cast", op("Add", op("Clip", whole, -127.0, 127.0), zero), to=dtype)
    weight = op("Gather", table, op("Cast", codes, to=DataType.INT32))
    zeros = op("Cast", op("Expand", zero, op("Shape", scale)), to=dtype)
    return op("DequantizeLinear", weight, op("Div", scale, _factor(op, 0)), zeros, axis=0)


def _whole_bias(op: FunctionBuilder, bias: Value, scale: Value, input_scale: Value) -> Value:
    step = op("Mul", op("Div", scale, _factor(op, 0)), input_scale)
    whole = op("Cast", op("Round", op("Div", bias, step)), to=DataType.INT32)
    return op("DequantizeLinear", whole, step, axis=0)


def _zero(op: FunctionBuilder) -> Value:
    return op("Cast", op.read("zero_point"), to=DataType.UINT8)


def _to_bytes(
    op: FunctionBuilder, x: Value, scale: Value, zero_point: str, levels: str | None = None
) -> Value:
    """The last two name attributes. Without `levels` there are 256."""

    def body(op: FunctionBuilder, x: Value, scale: Value) -> Value:
        found = op("QuantizeLinear", x, scale, _zero(op))
        if levels is None:
            return found
        return op(
            "Clip", found, None, op("Cast", op("Sub", op.read("levels"), 1), to=DataType.UINT8)
        )

    names: dict[str, Any] = {"zero_point": zero_point} | ({"levels": levels} if levels else {})
    return op.call(
        "ToBytes" + "Clipped" * bool(levels), body, op.references(**names), x=x, scale=scale
    )


def _from_bytes(op: FunctionBuilder, x: Value, scale: Value, zero_point: str) -> Value:
    def body(op: FunctionBuilder, x: Value, scale: Value) -> Value:
        return op("DequantizeLinear", x, scale, _zero(op))

    return op.call("FromBytes", body, op.references(zero_point=zero_point), x=x, scale=scale)
