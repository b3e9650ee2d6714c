"""The bodies of the ONNX functions of a decoder's nodes."""

from collections.abc import Sequence

from onnx_ir import Value

from quantize_tool.formats.decoder import PASTS, CachedAttention, DecoderStep, Gate, RmsNorm
from quantize_tool.formats.transformer import OPERANDS
from quantize_tool.targets.function_builder import FunctionBuilder
from quantize_tool.targets.functions import activate
from quantize_tool.targets.transformer_functions import shares_of

_SWAP_TOKENS_AND_HEADS = [0, 2, 1, 3]


def decoder_body(step: DecoderStep, op: FunctionBuilder, *inputs: Value) -> Sequence[Value]:
    if isinstance(step, RmsNorm):
        return [_rms_norm(op, *inputs)]
    if isinstance(step, Gate):
        return [_gate(step, op, *inputs)]
    return _cached_attention(step, op)


def _rms_norm(op: FunctionBuilder, x: Value, gain: Value) -> Value:
    """In the one form that onnxruntime fuses."""
    mean = op("ReduceMean", op("Pow", x, 2.0), [-1])
    return op("Mul", op("Div", x, op("Sqrt", op("Add", mean, op.read("epsilon")))), gain)


def _gate(step: Gate, op: FunctionBuilder, x: Value) -> Value:
    gate, up = op.outputs(2, "Split", x, axis=-1, num_outputs=2)
    if step.activation == "silu":
        return op("Mul", activate(op, "silu", gate), up)
    return op("Mul", op("Gelu", gate, approximate="tanh"), up)


def _cached_attention(step: CachedAttention, op: FunctionBuilder) -> Sequence[Value]:
    """The queries that share a key become rows of one product, so no key is repeated."""
    heads, key_heads = op.outputs(2, "Split", op.read("heads"), num_outputs=2)
    starts = op.outputs(3, "Split", op.read("starts"), num_outputs=3)
    size = op("Unsqueeze", op.read("size"), [0])

    def shape(*sizes: Value | list[int]) -> Value:
        return op("Concat", *sizes, axis=0)

    def heads_first(name: str, start: Value, count: Value) -> Value:
        end = op("Add", start, op("Mul", count, size))
        cut = op(
            "Reshape", op("Slice", op.inputs[name], start, end, [2]), shape([0, 0], count, size)
        )
        return op("Transpose", cut, perm=_SWAP_TOKENS_AND_HEADS)

    query, key, value = map(heads_first, OPERANDS, starts, (heads, key_heads, key_heads))
    if step.is_rotary:
        query, key = _rotated(op, query), _rotated(op, key)
    key, value = (
        op("Concat", op.inputs[past], new, axis=2)
        for past, new in zip(PASTS, (key, value), strict=True)
    )
    by_key, by_query = shape([0], key_heads, [-1, 0]), shape([0], heads, [-1, 0])
    products = op("MatMul", op("Reshape", query, by_key), op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = op("Reshape", op("Mul", products, op.read("scale")), by_query)
    mixed = op("MatMul", op("Reshape", shares_of(step, op, scores), by_key), value)
    tokens_first = op("Transpose", op("Reshape", mixed, by_query), perm=_SWAP_TOKENS_AND_HEADS)
    return op("Reshape", tokens_first, [0, 0, -1]), key, value


def _rotated(op: FunctionBuilder, x: Value) -> Value:
    first, second = op.outputs(2, "Split", x, axis=3, num_outputs=2)
    turned = op("Concat", op("Neg", second), first, axis=3)
    return op("Add", op("Mul", x, op.inputs["cos"]), op("Mul", turned, op.inputs["sin"]))
