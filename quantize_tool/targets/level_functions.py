"""The ONNX functions of the nodes that pass levels, with their channels last.

Each works with its channels first between two Transposes, which onnxruntime cancels against those
of its neighbours. Carrying NaN through bytes takes several passes over a tensor, so an If skips
them unless one cheap pass has found a NaN.
"""

from collections.abc import Iterable

import onnx

from quantize_tool.formats.layers import KERNEL_DOMAIN, NODE_INPUTS, STANDARD_DOMAIN, PackedLayer
from quantize_tool.formats.levels import (
    INPUT_LEVELS,
    NAN_BYTE,
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    ImageMean,
    LevelStep,
    MaxPool,
    Pooling,
    Quantizer,
)
from quantize_tool.targets.functions import ACTIVATIONS, convolution, function

_FIRST = f"Transpose<perm = {list(TO_CHANNELS_FIRST)}>"
_LAST = f"Transpose<perm = {list(TO_CHANNELS_LAST)}>"
_INPUT = ("input_levels", "zero_point")
_OUTPUT = ("output_levels", "output_zero_point")
_POOLING = tuple(Pooling.__dataclass_fields__)
_WINDOW = """kernel_shape: ints = @pool_shape, strides: ints = @pool_strides,
    pads: ints = @pool_pads, ceil_mode: int = @ceil_mode"""


def level_functions(step: PackedLayer | LevelStep) -> list[onnx.FunctionProto]:
    """The node's own function, after the helpers that it calls."""
    if isinstance(step, PackedLayer):
        return _layer(step)
    if isinstance(step, ImageMean):
        helpers, inputs = [], ["x"]
        body = f"image = {_FIRST}(x) means = GlobalAveragePool(image) y = {_LAST}(means)"
    elif isinstance(step, MaxPool):
        helpers, inputs = [] if step.on_levels else [_has_nan(), _pool()], ["x"]
        pool = f"{_find_nan('image')} pooled = {_call('Pool', _POOLING)}(image, has_nan)"
        if step.on_levels:
            pool = f"pooled = MaxPool<{_WINDOW}>(image)"
        body = f"image = {_FIRST}(x) {pool} y = {_LAST}(pooled)"
    else:
        helper, quantize = _quantizer(step.quantizer, "image")
        is_rounded = step.quantizer.rule == "rounded"
        helpers, inputs = [*[_has_nan()] * is_rounded, helper], ["x", "rule"]
        body = f"""last = Transpose<perm: ints = @perm>(x)
            image = {_FIRST}(last)
            {_find_nan("image") * is_rounded}
            levels = {quantize}
            y = {_LAST}(levels)"""
    return [*helpers, function(KERNEL_DOMAIN, step.op_type, inputs, step.attributes(), [body])]


def _call(helper: str, attributes: Iterable[str]) -> str:
    types = {name: "ints" if name.startswith("pool") else "int" for name in attributes}
    passed = ", ".join(f"{name}: {kind} = @{name}" for name, kind in types.items())
    return f"{STANDARD_DOMAIN}.{helper}<{passed}>"


def _find_nan(floats: str) -> str:
    return f"has_nan = {STANDARD_DOMAIN}.HasNan({floats})"


def _quantizer(quantizer: Quantizer, floats: str) -> tuple[onnx.FunctionProto, str]:
    """A helper, and the call of it that gives levels."""
    if quantizer.rule == "rounded":
        return _round(), f"{_call('Round', _OUTPUT)}({floats}, rule, has_nan)"
    return _compare(), f"{_call('Compare', _OUTPUT)}({floats}, rule)"


def _layer(layer: PackedLayer) -> list[onnx.FunctionProto]:
    helpers, product = convolution(layer)
    helpers += [_has_nan_byte(), _dequantize()]
    # Without a residual, the result holds a NaN only if the input does. But onnxruntime 1.21 aborts
    # on a Conv whose only reader is an If, so a bare Conv is searched all the same.
    is_bare = layer.activation == "none" and not layer.pooling
    searches = (layer.has_residual or is_bare) and layer.output and layer.output.rule == "rounded"
    has_nan = "input_has_nan" if searches else "has_nan"
    lines = [
        f"image = {_FIRST}(x) {has_nan} = {STANDARD_DOMAIN}.HasNanByte(image)",
        f"q = {_call('Dequantize', _INPUT)}(image, input_scale, {has_nan})",
        product.format(q="q", biased="s"),
    ]
    result, outputs = "s", []
    if layer.has_residual:
        lines += [_residual(layer), "total = Add(s, added)"]
        result = "total"
    if layer.activation != "none":
        lines.append(ACTIVATIONS[layer.activation].format(x=result, y="active"))
        result = "active"
    if searches:
        helpers.append(_has_nan())
        lines.append(_find_nan(result))
    if layer.pooling:
        helpers.append(_pool())
        lines.append(f"pooled = {_call('Pool', _POOLING)}({result}, has_nan)")
        result = "pooled"
    if layer.gives_floats:
        lines.append(f"y = {_LAST}({result})")
        outputs.append("y")
    if layer.output:
        helper, quantize = _quantizer(layer.output, result)
        helpers.append(helper)
        lines.append(f"z = {quantize} levels = {_LAST}(z)")
        outputs.append("levels")
    inputs = [*NODE_INPUTS, *["rule"] * bool(layer.output)]
    own = function(KERNEL_DOMAIN, layer.op_type, inputs, layer.attributes(), lines, outputs)
    return [*helpers, own]


def _residual(layer: PackedLayer) -> str:
    """Define `added`, the residual as floats."""
    if layer.residual_scale is None:
        return f"added = {_FIRST}(residual)"
    return f"""bytes = {_FIRST}(residual)
        bytes_have_nan = {STANDARD_DOMAIN}.HasNanByte(bytes)
        step = Constant<value_float: float = @residual_scale>()
        added = {STANDARD_DOMAIN}.Dequantize<input_levels = {len(INPUT_LEVELS["int8"])},
            zero_point: int = @residual_zero_point>(bytes, step, bytes_have_nan)"""


def _origin(count: str, zero_point: str) -> str:
    """Define `origin`, the byte of 0.0. The lowest level is -(count / 2)."""
    return f"""count = Constant<value_int: int = @{count}>()
        point = Constant<value_int: int = @{zero_point}>()
        two = Constant<value_int = 2>()
        half = Div(count, two)
        whole = Add(half, point)
        origin = Cast<to = 2>(whole)"""


def _has_nan() -> onnx.FunctionProto:
    """Infinities of both signs count too, which costs only time."""
    body = "total = ReduceSum<keepdims = 0>(x) y = IsNaN(total)"
    return function(STANDARD_DOMAIN, "HasNan", ["x"], [], [body])


def _has_nan_byte() -> onnx.FunctionProto:
    body = f"""peak = ReduceMax<keepdims = 0>(x)
        number = Cast<to = 7>(peak)
        nan_byte = Constant<value_int = {NAN_BYTE}>()
        y = Equal(number, nan_byte)"""
    return function(STANDARD_DOMAIN, "HasNanByte", ["x"], [], [body])


def _if_nan(compute: str, patch: str) -> str:
    """Define `y`. `compute` defines `{y}`, and `patch` defines `patched` from that."""
    return f"""y = If(has_nan) <
        then_branch = with_nan () => (patched) {{ {f"{compute} {patch}".format(y="unpatched")} }},
        else_branch = without_nan () => (plain) {{ {compute.format(y="plain")} }}>"""


def _dequantize() -> onnx.FunctionProto:
    patch = f"""bytes = Cast<to = 6>(x)
        nan_byte = Constant<value = int32 {{{{{NAN_BYTE}}}}}>()
        lost = Equal(bytes, nan_byte)
        negative = Neg(scale)
        nan = Sqrt(negative)
        patched = Where(lost, nan, {{y}})"""
    choice = _if_nan("{y} = DequantizeLinear(x, scale, origin)", patch)
    inputs = ["x", "scale", "has_nan"]
    return function(STANDARD_DOMAIN, "Dequantize", inputs, _INPUT, [_origin(*_INPUT), choice])


def _round() -> onnx.FunctionProto:
    constants = f"""{_origin(*_OUTPUT)}
        one = Constant<value_int = 1>()
        last = Sub(count, one)
        top = Cast<to = 2>(last)
        nan_byte = Constant<value = uint8 {{{NAN_BYTE}}}>()"""
    choice = _if_nan(
        "{y}_bytes = QuantizeLinear(x, scale, origin) {y} = Clip({y}_bytes, , top)",
        "lost = IsNaN(x) patched = Where(lost, nan_byte, {y})",
    )
    inputs = ["x", "scale", "has_nan"]
    return function(STANDARD_DOMAIN, "Round", inputs, _OUTPUT, [constants, choice])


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
        reaches_upper = Not(under_upper)
        reaches_either = Not(under_both)
        one = Cast<to = 1>(reaches_upper)
        other = Cast<to = 1>(reaches_either)
        bytes = Add(one, other)
        y = Cast<to = 2>(bytes)"""
    return function(STANDARD_DOMAIN, "Compare", ["x", "thresholds"], _OUTPUT, [body])


def _pool() -> onnx.FunctionProto:
    """MaxPool leaves open what becomes of NaN, and a mean keeps it."""
    choice = _if_nan(
        "{y} = Identity(peak)",
        f"mean = AveragePool<{_WINDOW}>(x) lost = IsNaN(mean) patched = Where(lost, mean, {{y}})",
    )
    body = [f"peak = MaxPool<{_WINDOW}>(x)", choice]
    return function(STANDARD_DOMAIN, "Pool", ["x", "has_nan"], _POOLING, body)
