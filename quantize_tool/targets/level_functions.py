"""The bodies of the ONNX functions of the nodes that pass levels, with their channels last.

Each works with its channels first between two Transposes, which onnxruntime cancels against those
of its neighbours. Carrying NaN through bytes takes several passes over a tensor, so an If skips
them unless one cheap pass has found a NaN.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from quantize_tool.formats.builder import Builder
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import (
    INPUT_LEVELS,
    NAN_BYTE,
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    ImageMean,
    LevelStep,
    MaxPool,
    PoolWindow,
    Quantizer,
)
from quantize_tool.targets.function_builder import FunctionBuilder
from quantize_tool.targets.functions import activate, biased_product

_INPUT = ("input_levels", "zero_point")
_OUTPUT = ("output_levels", "output_zero_point")


def level_step_body(step: LevelStep, op: FunctionBuilder, x: Value, *_: Value) -> Value:
    """The function of a node without weights."""
    if isinstance(step, ImageMean):
        return _last(op, op("GlobalAveragePool", _first(op, x)))
    if isinstance(step, MaxPool):
        image = _first(op, x)
        if step.on_levels:
            return _last(op, op("MaxPool", image, **pool_window(op)))
        return _last(op, _pooled(op, image, _has_nan(op, image)))
    image = _first(op, op("Transpose", x, **op.references("perm")))
    return _last(op, _levels(op, step.quantizer, image))


def level_layer_body(layer: PackedLayer, op: FunctionBuilder, x: Value, *_: Value) -> list[Value]:
    """The function of a layer that takes levels. It gives floats, levels, or both."""
    image = _first(op, x)
    has_nan = _has_nan_byte(op, image)
    q = _floats(op, image, op.inputs["input_scale"], op.references(*_INPUT))
    total = biased_product(op, layer, q)
    if layer.has_residual:
        added = _first(op, op.inputs["residual"])
        if layer.residual_scale:
            kind = {"input_levels": len(INPUT_LEVELS["int8"])}
            zero_point = op.references(zero_point="residual_zero_point")
            added = _floats(op, added, op.read("residual_scale"), kind | zero_point)
        total = op("Add", total, added)
    result = activate(op, layer.activation, total)
    # Without a residual, the result holds a NaN only if the input does. But onnxruntime 1.21 aborts
    # on a Conv whose only reader is an If, so a bare Conv is searched all the same.
    is_bare = layer.activation == "none" and not layer.pooling
    if (layer.has_residual or is_bare) and layer.output and layer.output.rule == "rounded":
        has_nan = _has_nan(op, result)
    if layer.pooling:
        result = _pooled(op, result, has_nan)
    outputs = [_last(op, result)] if layer.gives_floats else []
    if layer.output:
        outputs.append(_last(op, _levels(op, layer.output, result, has_nan)))
    return outputs


def _first(op: Builder, x: Value) -> Value:
    return op("Transpose", x, perm=TO_CHANNELS_FIRST)


def _last(op: Builder, x: Value) -> Value:
    return op("Transpose", x, perm=TO_CHANNELS_LAST)


def _has_nan(op: FunctionBuilder, x: Value) -> Value:
    """Infinities of both signs count too, which costs only time."""
    return op.call("HasNan", lambda op, x: op("IsNaN", op("ReduceSum", x, keepdims=0)), {}, x=x)


def _has_nan_byte(op: FunctionBuilder, levels: Value) -> Value:
    def body(op: Builder, x: Value) -> Value:
        return op("Equal", op("Cast", op("ReduceMax", x, keepdims=0), to=DataType.INT64), NAN_BYTE)

    return op.call("HasNanByte", body, {}, x=levels)


def _if_nan(
    op: FunctionBuilder,
    has_nan: Value,
    compute: Callable[[Builder], Value],
    patch: Callable[[Builder, Value], Value],
) -> Value:
    """What `compute` gives, passed through `patch` only if there is a NaN."""
    patched = op.branch("with_nan", lambda op: patch(op, compute(op)))
    return op("If", has_nan, then_branch=patched, else_branch=op.branch("without_nan", compute))


def _origin(op: FunctionBuilder, count: str, zero_point: str) -> Value:
    """The byte of 0.0, from the attributes so named. The lowest level is -(count / 2)."""
    whole = op("Add", op("Div", op.read(count), 2), op.read(zero_point))
    return op("Cast", whole, to=DataType.UINT8)


def _floats(op: FunctionBuilder, levels: Value, scale: Value, kind: dict[str, Any]) -> Value:
    def body(op: FunctionBuilder, x: Value, scale: Value, has_nan: Value) -> Value:
        def patch(op: Builder, floats: Value) -> Value:
            lost = op("Equal", op("Cast", x, to=DataType.INT32), np.int32(NAN_BYTE))
            return op("Where", lost, op("Sqrt", op("Neg", scale)), floats)

        origin = _origin(op, *_INPUT)
        return _if_nan(op, has_nan, lambda op: op("DequantizeLinear", x, scale, origin), patch)

    has_nan = _has_nan_byte(op, levels)
    return op.call("Dequantize", body, kind, x=levels, scale=scale, has_nan=has_nan)


def _levels(
    op: FunctionBuilder, quantizer: Quantizer, floats: Value, has_nan: Value | None = None
) -> Value:
    kind, rule = op.references(*_OUTPUT), op.inputs["rule"]
    if quantizer.rule == "compared":
        return op.call("Compare", _compare, kind, x=floats, thresholds=rule)
    return op.call(
        "Round", _round, kind, x=floats, scale=rule, has_nan=has_nan or _has_nan(op, floats)
    )


def _round(op: FunctionBuilder, x: Value, scale: Value, has_nan: Value) -> Value:
    origin = _origin(op, *_OUTPUT)
    top = op("Cast", op("Sub", op.read("output_levels"), 1), to=DataType.UINT8)
    nan_byte = op.constant(np.uint8(NAN_BYTE))
    return _if_nan(
        op,
        has_nan,
        lambda op: op("Clip", op("QuantizeLinear", x, scale, origin), None, top),
        lambda op, levels: op("Where", op("IsNaN", x), nan_byte, levels),
    )


def _compare(op: Builder, x: Value, thresholds: Value) -> Value:
    """Binary levels have one row of thresholds, which then serves as both."""
    edges = op("Unsqueeze", thresholds, [2, 3])
    lower, upper = op("Gather", edges, 0), op("Gather", edges, -1)
    under_lower, under_upper = op("Less", x, lower), op("Less", x, upper)
    reached = [op("Not", under) for under in (under_upper, op("And", under_lower, under_upper))]
    count = op("Add", *(op("Cast", flag, to=DataType.FLOAT) for flag in reached))
    return op("Cast", count, to=DataType.UINT8)


def pool_window(op: FunctionBuilder) -> dict[str, Any]:
    window = op.references(kernel_shape="pool_shape", strides="pool_strides", pads="pool_pads")
    return window | op.references("ceil_mode")


def _pooled(op: FunctionBuilder, image: Value, has_nan: Value) -> Value:
    """MaxPool leaves open what becomes of NaN, and a mean keeps it."""

    def body(op: FunctionBuilder, x: Value, has_nan: Value) -> Value:
        def patch(op: Builder, peak: Value) -> Value:
            mean = op("AveragePool", x, **window)
            return op("Where", op("IsNaN", mean), mean, peak)

        peak = op("MaxPool", x, **(window := pool_window(op)))
        return _if_nan(op, has_nan, lambda op: op("Identity", peak), patch)

    attributes = op.references(*PoolWindow.__dataclass_fields__)
    return op.call("Pool", body, attributes, x=image, has_nan=has_nan)
