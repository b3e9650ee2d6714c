"""The ONNX functions that define our nodes in standard operators.

Everything that depends on the weights alone is folded when onnxruntime loads the file, which
leaves an ordinary float Conv or MatMul for its own optimiser. Folding keeps every intermediate
tensor of every layer until it ends, so as few steps as possible make four bytes a weight.
"""

from collections.abc import Iterable, Sequence

import onnx
import onnx.parser

from quantize_tool.formats.layers import (
    DOMAIN_VERSION,
    NODE_INPUTS,
    OPSET,
    STANDARD_DOMAIN,
    PackedLayer,
)
from quantize_tool.formats.levels import INPUT_LEVELS
from quantize_tool.formats.weight_formats import WEIGHT_FORMATS, Encoding

#: onnxruntime 1.20 reads it.
IR_VERSION = 9
#: onnxruntime's own operators.
CONTRIB_DOMAIN = "com.microsoft"

_WEIGHT_INPUTS = NODE_INPUTS[1:4]
_WEIGHT_ATTRIBUTES = ("format_version", "weight_shape")
#: Statements that define `{y}` from `{x}`.
ACTIVATIONS = {
    "none": "",
    "relu": "{y} = Relu({x})",
    "relu6": """low = Constant<value_float = 0.0>()
                high = Constant<value_float = 6.0>()
                {y} = Clip({x}, low, high)""",
    "gelu": "{y} = Gelu({x})",
    "silu": "gate = Sigmoid({x}) {y} = Mul({x}, gate)",
    "hardswish": "{y} = HardSwish({x})",
}
_ROW_LENGTH = """shape = Constant<value_ints: ints = @weight_shape>()
                 one = Constant<value_ints = [1]>()
                 many = Constant<value_ints = [99]>()
                 row_shape = Slice(shape, one, many)
                 length = ReduceProd(row_shape)"""


def functions_for(layer: PackedLayer, domain: str) -> list[onnx.FunctionProto]:
    """The layer's own function, after the helpers that it calls."""
    codes = code_functions(layer.encoding)
    if layer.kind == "Embedding":
        return [*codes, _embedding(layer)]
    if layer.kind == "Weight":
        return [*codes, _weight(layer.encoding)]
    if layer.kind == "Linear":
        helpers = [*(codes if layer.format.planes > 1 else ()), _transposed_weight(layer.encoding)]
        product = (
            _weight_call(helpers[-1]) + "product = MatMul({q}, w) {biased} = Add(product, bias)"
        )
    else:
        helpers, product = convolution(layer)
    body = layer_body(layer, product)
    return [*helpers, function(domain, layer.op_type, NODE_INPUTS, layer.attributes(), body)]


def convolution(layer: PackedLayer) -> tuple[list[onnx.FunctionProto], str]:
    """Helpers, and the statements that define `{biased}` from the quantized input `{q}`."""
    helpers = [*code_functions(layer.encoding), _weight(layer.encoding)]
    product = """{biased} = Conv<strides: ints = @strides, pads: ints = @pads,
        dilations: ints = @dilations, group: int = @group>({q}, w, bias)"""
    return helpers, _weight_call(helpers[-1]) + product


def _weight_call(helper: onnx.FunctionProto) -> str:
    return f"""w = {STANDARD_DOMAIN}.{helper.name}
        <format_version: int = @format_version, weight_shape: ints = @weight_shape>
        (packed, positive_scale, negative_scale) """


def function(
    domain: str,
    name: str,
    inputs: Iterable[str],
    attributes: Iterable[str],
    body: Iterable[str],
    outputs: Iterable[str] = ("y",),
) -> onnx.FunctionProto:
    """A function from statements in ONNX's text syntax that define its outputs."""
    names, statements = ", ".join(attributes), "\n".join(body)
    versions = {"": OPSET, STANDARD_DOMAIN: DOMAIN_VERSION}
    if f"{CONTRIB_DOMAIN}." in statements:
        versions[CONTRIB_DOMAIN] = 1
    imports = ", ".join(f'"{used}" : {version}' for used, version in versions.items())
    header = f'<domain: "{domain}", opset_import: [{imports}]> {name} {names and f"<{names}>"}'
    signature = f"({', '.join(inputs)}) => ({', '.join(outputs)})"
    return onnx.parser.parse_function(f"{header} {signature} {{ {statements} }}")


_ROUND_RESIDUAL = """added_step = Constant<value_float: float = @residual_scale>()
    added_point = Constant<value_int: int = @residual_zero_point>()
    added_origin = Cast<to = 1>(added_point)
    added_bottom = Constant<value_float = -127.0>()
    added_top = Constant<value_float = 127.0>()
    added_least = Sub(added_bottom, added_origin)
    added_most = Sub(added_top, added_origin)
    added_ratio = Div(residual, added_step)
    added_rounded = Round(added_ratio)
    added_level = Clip(added_rounded, added_least, added_most)
    added = Mul(added_level, added_step)"""


def layer_body(layer: PackedLayer, product: str) -> list[str]:
    """Quantize the input, multiply, add the residual, apply the activation.

    `product` holds the statements that define `{biased}` from the quantized input `{q}`.
    """
    activated = layer.activation != "none"
    total = biased = "biased" if activated or layer.has_residual else "y"
    source = "x" if layer.input_kind == "float" else "q"
    lines = [_quantize_input(layer), product.format(q=source, biased=biased)]
    if layer.has_residual:
        total = "total" if activated else "y"
        added = "added" if layer.residual_scale else "residual"
        lines += [_ROUND_RESIDUAL * bool(layer.residual_scale), f"{total} = Add({biased}, {added})"]
    return [*lines, ACTIVATIONS[layer.activation].format(x=total, y="y")]


def _table(encoding: Encoding, bytes_axis: int) -> str:
    """Define `table`, the int8 codes of every valid byte, with the bytes along axis 0 or 1."""
    form = WEIGHT_FORMATS[encoding]
    base, per_byte = form.base, form.digits_per_byte
    allowed = [form.levels[0] + digit * form.levels.step for digit in range(base)]
    return f"""first = Constant<value_int = 0>()
        step = Constant<value_int = 1>()
        count = Constant<value_int = {base**per_byte}>()
        bytes = Range(first, count, step)
        places = Constant<value_ints = {[base**place for place in range(per_byte)]}>()
        across = Constant<value_ints = [1]>()
        column = Unsqueeze({"places" if bytes_axis else "bytes"}, across)
        shifted = Div({"bytes, column" if bytes_axis else "column, places"})
        base = Constant<value_int = {base}>()
        digits = Mod(shifted, base)
        alphabet = Constant<value = int8[{base}] {{{", ".join(map(str, allowed))}}}>()
        table = Gather(alphabet, digits)
        per_byte = Constant<value_int = {per_byte}>()"""


def code_functions(encoding: Encoding) -> list[onnx.FunctionProto]:
    """`Codes_ENCODING`, after any helper that it calls."""
    if WEIGHT_FORMATS[encoding].planes == 1:
        return [_codes(encoding)]
    body = f"""low_bytes, high_bytes = Split<axis = -1, num_outputs = 2>(packed)
        low_codes = {STANDARD_DOMAIN}.Codes_ternary(low_bytes, length)
        high_codes = {STANDARD_DOMAIN}.Codes_ternary(high_bytes, length)
        low = Cast<to = 1>(low_codes)
        high = Cast<to = 1>(high_codes)
        total = Sum(low, high, high, high)
        y = Cast<to = 3>(total)"""
    own = function(STANDARD_DOMAIN, f"Codes_{encoding}", ["packed", "length"], [], [body])
    return [_codes("ternary"), own]


def _codes(encoding: Encoding) -> onnx.FunctionProto:
    """Bytes `[..., n]` to int8 codes `[..., length]`."""
    body = "y = Cast<to = 3>(packed)"
    if encoding != "int8":
        body = f"""{_table(encoding, 0)}
            index = Cast<to = 6>(packed)
            groups = Gather(table, index)
            outer = Shape<end = -1>(packed)
            width = Shape<start = -1>(packed)
            slots = Mul(width, per_byte)
            shape = Concat<axis = 0>(outer, slots)
            padded = Reshape<allowzero = 1>(groups, shape)
            start = Constant<value_ints = [0]>()
            last = Constant<value_ints = [-1]>()
            y = Slice(padded, start, length, last)"""
    return function(STANDARD_DOMAIN, f"Codes_{encoding}", ["packed", "length"], [], [body])


def _unpack(encoding: Encoding, packed: str) -> str:
    return f"{_ROW_LENGTH} codes = {STANDARD_DOMAIN}.Codes_{encoding}({packed}, length)"


def _dequantize(encoding: Encoding, scale_names: Sequence[str], axis: int, out: str) -> str:
    """Scale `codes`, in which each output channel runs along `axis`."""
    positive, negative = scale_names
    scales = f"""along = Constant<value_ints = [{axis}]>()
        up = Unsqueeze({positive}, along)
        down = Unsqueeze({negative}, along)"""
    if len(WEIGHT_FORMATS[encoding].levels) > 3:
        return f"""{scales}
            levels = Cast<to = 1>(codes)
            zero = Constant<value_float = 0.0>()
            above = Greater(levels, zero)
            scale = Where(above, up, down)
            {out} = Mul(levels, scale)"""
    # A code is an index into its channel's three values; -1 counts from the end.
    return f"""{scales}
        zeros = Sub(up, up)
        below = Neg(down)
        values = Concat<axis = {axis}>(zeros, up, below)
        index = Cast<to = 6>(codes)
        {out} = GatherElements<axis = {axis}>(values, index)"""


def _weight(encoding: Encoding) -> onnx.FunctionProto:
    rows = _dequantize(encoding, _WEIGHT_INPUTS[1:], -1, "rows")
    body = [_unpack(encoding, "packed"), rows, "y = Reshape(rows, shape)"]
    return function(STANDARD_DOMAIN, f"Weight_{encoding}", _WEIGHT_INPUTS, _WEIGHT_ATTRIBUTES, body)


def _transposed_weight(encoding: Encoding) -> onnx.FunctionProto:
    """The `[C, O]` operand of MatMul, transposed while it is still packed."""
    codes = "codes = Cast<to = 3>(columns)"
    if WEIGHT_FORMATS[encoding].planes > 1:
        codes = f"""{_ROW_LENGTH} rows = {STANDARD_DOMAIN}.Codes_{encoding}(packed, length)
            codes = Transpose<perm = [1, 0]>(rows)"""
    elif encoding != "int8":
        # Row k of the codes is `planes[k % per_byte][k / per_byte]`.
        codes = f"""{_table(encoding, 1)}
            lookup = Cast<to = 6>(columns)
            planes = Gather<axis = 1>(table, lookup)
            shape = Constant<value_ints: ints = @weight_shape>()
            length = Gather(shape, step)
            positions = Range(first, length, step)
            k = Unsqueeze(positions, across)
            place = Mod(k, per_byte)
            byte = Div(k, per_byte)
            pairs = Concat<axis = 1>(place, byte)
            codes = GatherND(planes, pairs)"""
    weight = _dequantize(encoding, _WEIGHT_INPUTS[1:], 0, "y")
    body = ["columns = Transpose<perm = [1, 0]>(packed)", codes, weight]
    name = f"TransposedWeight_{encoding}"
    return function(STANDARD_DOMAIN, name, _WEIGHT_INPUTS, _WEIGHT_ATTRIBUTES, body)


def _embedding(layer: PackedLayer) -> onnx.FunctionProto:
    """Only the rows asked for are unpacked, so the table stays packed in memory."""
    body = [
        "rows = Gather(packed, x)",
        "positive = Gather(positive_scale, x)",
        "negative = Gather(negative_scale, x)",
        _unpack(layer.encoding, "rows"),
        _dequantize(layer.encoding, ["positive", "negative"], -1, "y"),
    ]
    return function(STANDARD_DOMAIN, layer.op_type, NODE_INPUTS[:4], layer.attributes(), body)


def _quantize_input(layer: PackedLayer) -> str:
    """Define `q`, the float value of the quantized input."""
    if layer.input_kind == "float":
        return ""
    if layer.input_kind == "int8" and layer.kind == "Linear":
        return """magnitude = Abs(x)
            last = Constant<value_ints = [-1]>()
            peak = ReduceMax(magnitude, last)
            tiny = Constant<value_float = 1e-20>()
            span = Max(peak, tiny)
            top = Constant<value_float = 127.0>()
            step = Div(span, top)
            ratio = Div(x, step)
            level = Round(ratio)
            q = Mul(level, step)"""
    zero_point = """point = Constant<value_int: int = @zero_point>()
        origin = Cast<to = 1>(point)"""
    levels = INPUT_LEVELS[layer.input_kind]
    if layer.input_kind in ("int8", "int6"):
        return f"""{zero_point}
            ratio = Div(x, input_scale)
            rounded = Round(ratio)
            bottom = Constant<value_float = {levels[0]}.0>()
            top = Constant<value_float = {levels[-1]}.0>()
            least = Sub(bottom, origin)
            most = Sub(top, origin)
            level = Clip(rounded, least, most)
            q = Mul(level, input_scale)"""
    channel_shape = [-1] + [1] * (len(layer.weight_shape) - 2)
    lines = [zero_point, f"channels = Constant<value_ints = {channel_shape}>()"]
    for index, level in enumerate(levels):
        lines.append(f"""level{index} = Constant<value_float = {level}.0>()
            offset{index} = Sub(level{index}, origin)
            value{index} = Mul(offset{index}, input_scale)""")
    below = "value0"
    for index in range(1, len(levels)):
        chosen = "q" if index == len(levels) - 1 else f"chosen{index}"
        lines.append(f"""row{index} = Constant<value_int = {index - 1}>()
            flat{index} = Gather(thresholds, row{index})
            edge{index} = Reshape(flat{index}, channels)
            under{index} = Less(x, edge{index})
            {chosen} = Where(under{index}, {below}, value{index})""")
        below = chosen
    return "\n".join(lines)
