"""The bodies of the ONNX functions that define our layers in standard operators.

Everything that depends on the weights alone is folded when onnxruntime loads the file, which
leaves an ordinary float Conv or MatMul for its own optimiser. Folding keeps every intermediate
tensor of every layer until it ends, so as few steps as possible make four bytes a weight.
"""

from collections.abc import Callable
from functools import partial

from onnx_ir import DataType, Value

from quantize_tool.formats.builder import Builder
from quantize_tool.formats.codecs.codec import Codec, Width, as_indices, row_length
from quantize_tool.formats.layers import QUANTIZED_INPUT, Activation, PackedLayer
from quantize_tool.formats.levels import INPUT_LEVELS
from quantize_tool.targets.function_builder import FunctionBuilder

#: onnxruntime 1.20 reads it.
IR_VERSION = 9
_SCALES = ("positive_scale", "negative_scale")

#: Gives a layer's biased product from its quantized input.
Product = Callable[[FunctionBuilder, PackedLayer, Value], Value]


def biased_product(op: FunctionBuilder, layer: PackedLayer, q: Value) -> Value:
    """A MatMul or a Conv with the weight as floats."""
    is_linear, bias = layer.kind == "Linear", row_array(op, layer, "bias")
    if layer.weight.is_stream:
        weight = _stream_weight(op, layer)
    else:
        name, body = ("TransposedWeight", _transposed_weight) if is_linear else ("Weight", _weight)
        weight = op.call(
            f"{name}_{layer.encoding}",
            partial(body, layer.weight.codec),
            op.references("format_version", "weight_shape"),
            packed=op.inputs["packed"],
            **{role: row_array(op, layer, role) for role in _SCALES},
        )
    if is_linear:
        return op("Add", op("MatMul", q, weight), bias)
    return op("Conv", q, weight, bias, **op.references("strides", "pads", "dilations", "group"))


def row_array(op: FunctionBuilder, layer: PackedLayer, role: str) -> Value:
    """The scales or the bias, as float32."""
    stored = op.inputs[role]
    return op("Cast", stored, to=DataType.FLOAT) if layer.takes_half_floats else stored


def has_one_scale(layer: PackedLayer) -> bool:
    """Whether the layer's function leaves out the choice of a scale by a code's sign."""
    return layer.weight.is_stream and not layer.weight.has_two_scales


def layer_body(
    layer: PackedLayer, op: FunctionBuilder, *_: Value, product: Product = biased_product
) -> Value:
    """Quantize the input, multiply, add the residual and apply the activation, all in floats."""
    if layer.kind in ("Weight", "Embedding"):
        if layer.weight.is_stream:
            return _stream_weight(op, layer)
        body = _weight if layer.kind == "Weight" else _embedding
        scales = (row_array(op, layer, role) for role in _SCALES)
        return body(layer.weight.codec, op, op.inputs["packed"], *scales)
    q = op.inputs["x"]
    if layer.input_kind != "float":
        q = _quantized_input(op, layer)
        q.name = QUANTIZED_INPUT
    return finished(op, layer, product(op, layer, q))


def finished(op: FunctionBuilder, layer: PackedLayer, total: Value, adding: str = "Add") -> Value:
    """The biased product with its residual and its activation."""
    if layer.has_residual:
        residual = op.inputs["residual"]
        if layer.residual_scale:
            step, zero_point = op.read("residual_scale"), op.read("residual_zero_point")
            residual = _rounded(op, residual, step, zero_point, INPUT_LEVELS["int8"])
        total = op(adding, total, residual)
    return activate(op, layer.activation, total)


def activate(op: Builder, activation: Activation, x: Value) -> Value:
    if activation == "none":
        return x
    if activation == "relu6":
        return op("Clip", x, 0.0, 6.0)
    if activation == "silu":
        return op("Mul", x, op("Sigmoid", x))
    return op({"relu": "Relu", "gelu": "Gelu", "hardswish": "HardSwish"}[activation], x)


def row_steps(op: Builder, x: Value) -> Value:
    """The step that spreads each row of a Linear's input over ±127."""
    return op("Div", op("Max", op("ReduceMax", op("Abs", x), [-1]), 1e-20), 127.0)


def codes_of(op: FunctionBuilder, codec: Codec, packed: Value, length: Value) -> Value:
    """The codec's decoder, as a helper that every layer in that encoding shares."""
    return op.call(f"Codes_{codec.name}", codec.decode, {}, packed=packed, length=length)


def whole_codes(op: FunctionBuilder, layer: PackedLayer) -> Value:
    """The layer's codes as int8, with a row or more axes for each output."""
    packed, shape, codec = op.inputs["packed"], op.read("weight_shape"), layer.weight.codec
    if layer.weight.is_stream:
        return op.call(f"Decode_{codec.name}", codec.decode_as, {}, packed=packed, shape=shape)
    return codes_of(op, codec, packed, row_length(op, shape))


def _weight(codec: Codec, op: FunctionBuilder, packed: Value, *scales: Value) -> Value:
    shape = op.read("weight_shape")
    codes = codes_of(op, codec, packed, row_length(op, shape))
    return op("Reshape", _scaled(op, codec, codes, -1, *scales), shape)


def _transposed_weight(codec: Codec, op: FunctionBuilder, packed: Value, *scales: Value) -> Value:
    assert isinstance(codec, Width)
    codes = codec.decode_transposed(op, packed, op.read("weight_shape"))
    return _scaled(op, codec, codes, 0, *scales)


def _embedding(codec: Codec, op: FunctionBuilder, packed: Value, *scales: Value) -> Value:
    """Only the rows asked for are unpacked, so the table stays packed."""
    rows, *own_scales = (op("Gather", array, op.inputs["x"]) for array in (packed, *scales))
    codes = codes_of(op, codec, rows, row_length(op, op.read("weight_shape")))
    return _scaled(op, codec, codes, -1, *own_scales)


def _stream_weight(op: FunctionBuilder, layer: PackedLayer) -> Value:
    """The floats that the layer's operator takes. An embedding's table folds only to its codes."""
    codes = whole_codes(op, layer)
    scales = [row_array(op, layer, role) for role in _SCALES[: 2 - has_one_scale(layer)]]
    if layer.kind == "Embedding":
        codes, *scales = (op("Gather", array, op.inputs["x"]) for array in (codes, *scales))
    if layer.kind == "Linear":
        codes = op("Transpose", codes, perm=[1, 0])
    else:
        axes = list(range(1 - len(layer.weight_shape), 0))
        scales = [op("Unsqueeze", scale, axes) for scale in scales]
    return _times_scales(op, codes, *scales)


def _times_scales(op: Builder, codes: Value, up: Value, down: Value | None = None) -> Value:
    levels = op("Cast", codes, to=DataType.FLOAT)
    return op("Mul", levels, op("Where", op("Greater", levels, 0.0), up, down) if down else up)


def _scaled(op: Builder, codec: Codec, codes: Value, axis: int, *scales: Value) -> Value:
    """The weights of codes in which each output channel runs along `axis`."""
    up, down = (op("Unsqueeze", scale, [axis]) for scale in scales)
    if codec.top > 1:
        return _times_scales(op, codes, up, down)
    # A code is an index into its channel's three values; -1 counts from the end.
    values = op("Concat", op("Sub", up, up), up, op("Neg", down), axis=axis)
    return op("GatherElements", values, as_indices(op, codes), axis=axis)


def _quantized_input(op: FunctionBuilder, layer: PackedLayer) -> Value:
    """The float value of the input's level."""
    x, scale = op.inputs["x"], op.inputs["input_scale"]
    levels = INPUT_LEVELS[layer.input_kind]
    if layer.input_kind == "int8" and layer.kind == "Linear":
        step = row_steps(op, x)
        return op("Mul", op("Round", op("Div", x, step)), step)
    if layer.input_kind in ("int8", "int6"):
        return _rounded(op, x, scale, op.read("zero_point"), levels)
    origin = op("Cast", op.read("zero_point"), to=DataType.FLOAT)
    values = [op("Mul", op("Sub", float(level), origin), scale) for level in levels]
    return compared(op, layer, x, op.inputs["thresholds"], *values)


def compared(
    op: Builder, layer: PackedLayer, x: Value, thresholds: Value, chosen: Value, *others: Value
) -> Value:
    """One of the values, from the lowest level's up, by how many thresholds `x` reaches."""
    channels = [-1, *[1] * (len(layer.weight_shape) - 2)]
    for row, value in enumerate(others):
        edges = op("Reshape", op("Gather", thresholds, row), channels)
        chosen = op("Where", op("Less", x, edges), chosen, value)
    return chosen


def _rounded(op: Builder, x: Value, step: Value, zero_point: Value, levels: range) -> Value:
    origin = op("Cast", zero_point, to=DataType.FLOAT)
    whole = op("Round", op("Div", x, step))
    least, most = (op("Sub", float(levels[end]), origin) for end in (0, -1))
    return op("Mul", op("Clip", whole, least, most), step)
