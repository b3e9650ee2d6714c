"""The ONNX functions of the nodes that pass levels, with their channels last.

Each works with its channels first between two Transposes, which onnxruntime cancels against those
of its neighbours.
"""

from collections.abc import Iterable

import onnx

from quantize_tool.formats.layers import KERNEL_DOMAIN, NODE_INPUTS, STANDARD_DOMAIN, PackedLayer
from quantize_tool.formats.levels import (
    NAN_BYTE,
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    MaxPool,
    Pooling,
    Quantize,
)
from quantize_tool.targets.functions import ACTIVATIONS, convolution, function

_FIRST = f"Transpose<perm = {list(TO_CHANNELS_FIRST)}>"
_LAST = f"Transpose<perm = {list(TO_CHANNELS_LAST)}>"
_LARGEST_FLOAT = 3.4028235e38
_INPUT = ("input_levels", "zero_point")
_OUTPUT = ("output_levels", "output_zero_point")
_POOLING = tuple(Pooling.__dataclass_fields__)
_WINDOW = """kernel_shape: ints = @pool_shape, strides: ints = @pool_strides,
    pads: ints = @pool_pads, ceil_mode: int = @ceil_mode"""


def level_functions(step: PackedLayer | Quantize | MaxPool) -> list[onnx.FunctionProto]:
    """The node's own function, after the helpers that it calls."""
    if isinstance(step, PackedLayer):
        return _layer(step)
    if isinstance(step, MaxPool):
        helpers, inputs = [] if step.on_levels else [_pool()], ["x"]
        pool = f"MaxPool<{_WINDOW}>" if step.on_levels else _call("Pool", _POOLING)
        body = f"image = {_FIRST}(x) pooled = {pool}(image) y = {_LAST}(pooled)"
    else:
        helpers, inputs = [_QUANTIZERS[step.quantizer.rule]()], ["x", "rule"]
        body = f"""last = Transpose<perm: ints = @perm>(x)
            image = {_FIRST}(last)
            levels = {_call(helpers[0].name, _OUTPUT)}(image, rule)
            y = {_LAST}(levels)"""
    return [*helpers, function(KERNEL_DOMAIN, step.op_type, inputs, step.attributes(), [body])]


def _call(helper: str, attributes: Iterable[str]) -> str:
    types = {name: "ints" if name.startswith("pool") else "int" for name in attributes}
    passed = ", ".join(f"{name}: {kind} = @{name}" for name, kind in types.items())
    return f"{STANDARD_DOMAIN}.{helper}<{passed}>"


def _layer(layer: PackedLayer) -> list[onnx.FunctionProto]:
    helpers, product = convolution(layer)
    helpers.append(_dequantize())
    lines = [
        f"q = {_call('Dequantize', _INPUT)}(x, input_scale)",
        product.format(q="q", biased="s"),
    ]
    result, outputs = "s", []
    if layer.has_residual:
        lines.append(f"added = {_FIRST}(residual) total = Add(s, added)")
        result = "total"
    if layer.activation != "none":
        lines.append(ACTIVATIONS[layer.activation].format(x=result, y="active"))
        result = "active"
    if layer.pooling:
        helpers.append(_pool())
        lines.append(f"pooled = {_call('Pool', _POOLING)}({result})")
        result = "pooled"
    if layer.gives_floats:
        lines.append(f"y = {_LAST}({result})")
        outputs.append("y")
    if layer.output:
        helpers.append(_QUANTIZERS[layer.output.rule]())
        lines.append(f"z = {_call(helpers[-1].name, _OUTPUT)}({result}, rule) levels = {_LAST}(z)")
        outputs.append("levels")
    inputs = [*NODE_INPUTS, *["rule"] * bool(layer.output)]
    own = function(KERNEL_DOMAIN, layer.op_type, inputs, layer.attributes(), lines, outputs)
    return [*helpers, own]


def _zero_byte(count: str, zero_point: str) -> str:
    """Define `zero`, the byte of 0.0 as a float. The lowest level is -(count / 2)."""
    return f"""count = Constant<value_int: int = @{count}>()
        point = Constant<value_int: int = @{zero_point}>()
        two = Constant<value_int = 2>()
        half = Div(count, two)
        whole = Add(half, point)
        zero = Cast<to = 1>(whole)"""


def _dequantize() -> onnx.FunctionProto:
    """Levels to floats with their channels first.

    Only the byte of NaN overflows the huge scale, and infinity less itself is NaN. In onnxruntime
    that is much faster than a Where.
    """
    body = f"""{_zero_byte(*_INPUT)}
        origin = Cast<to = 2>(zero)
        image = {_FIRST}(x)
        value = DequantizeLinear(image, scale, origin)
        huge = Constant<value_float = {_LARGEST_FLOAT / (NAN_BYTE - 0.5):.6e}>()
        swollen = DequantizeLinear(image, huge)
        zero_or_nan = Sub(swollen, swollen)
        y = Add(value, zero_or_nan)"""
    return function(STANDARD_DOMAIN, "Dequantize", ["x", "scale"], _INPUT, [body])


def _round() -> onnx.FunctionProto:
    """ThresholdedRelu turns NaN into 0, here the distance from the value of NaN's byte."""
    body = f"""{_zero_byte(*_OUTPUT)}
        origin = Cast<to = 2>(zero)
        size = Cast<to = 1>(count)
        one = Constant<value_float = 1.0>()
        top = Sub(size, one)
        most = Sub(top, zero)
        highest = Mul(most, scale)
        nan_byte = Constant<value_float = {NAN_BYTE}.0>()
        nan_level = Sub(nan_byte, zero)
        nan_value = Mul(nan_level, scale)
        capped = Clip(x, , highest)
        distance = Sub(nan_value, capped)
        known = ThresholdedRelu<alpha = 0.0>(distance)
        value = Sub(nan_value, known)
        y = QuantizeLinear(value, scale, origin)"""
    return function(STANDARD_DOMAIN, "Round", ["x", "scale"], _OUTPUT, [body])


def _compare() -> onnx.FunctionProto:
    """Binary levels have one row of thresholds, which then serves as both."""
    body = """axes = Constant<value_ints = [2, 3]>()
        edges = Unsqueeze(thresholds, axes)
        first = Constant<value_int = 0>()
        last = Constant<value_int = -1>()
        lower = Gather(edges, first)
        upper = Gather(edges, last)
        under_lower = Less(x, lower)
        under_upper = Less(x, upper)
        under_both = And(under_lower, under_upper)
        one = Cast<to = 1>(under_upper)
        other = Cast<to = 1>(under_both)
        steps = Add(one, other)
        top = Constant<value_float = 2.0>()
        bytes = Sub(top, steps)
        y = Cast<to = 2>(bytes)"""
    return function(STANDARD_DOMAIN, "Compare", ["x", "thresholds"], _OUTPUT, [body])


def _pool() -> onnx.FunctionProto:
    """MaxPool leaves open what becomes of NaN, and a mean keeps it."""
    body = f"""peak = MaxPool<{_WINDOW}>(x)
        mean = AveragePool<{_WINDOW}>(x)
        lost = IsNaN(mean)
        y = Where(lost, mean, peak)"""
    return function(STANDARD_DOMAIN, "Pool", ["x"], _POOLING, [body])


_QUANTIZERS = {"rounded": _round, "compared": _compare}
