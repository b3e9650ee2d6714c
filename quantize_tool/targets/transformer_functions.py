"""The bodies of the ONNX functions of the attention and LayerNorm nodes."""

from collections.abc import Container

from onnx_ir import Value

from quantize_tool.formats.decoder import CachedAttention
from quantize_tool.formats.transformer import OPERANDS, Attention, LayerNorm
from quantize_tool.targets.function_builder import FunctionBuilder


def transformer_body(
    step: Attention | LayerNorm, whole: Container[str], op: FunctionBuilder, *inputs: Value
) -> Value:
    """`whole` names the operands of which every attention in the file takes all heads."""
    if isinstance(step, LayerNorm):
        return op("LayerNormalization", *inputs, **op.references("epsilon"))
    query, key, value = (_heads(op, name, name in whole) for name in OPERANDS)
    products = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
    shares = shares_of(step, op, op("Mul", products, op.read("scale")))
    return op("Transpose", op("MatMul", shares, value), **op.references(perm="output_perm"))


def shares_of(step: Attention | CachedAttention, op: FunctionBuilder, scores: Value) -> Value:
    shares = op("Softmax", op("Add", scores, op.inputs["mask"]) if step.is_masked else scores)
    return op("ThresholdedRelu", shares, alpha=0.0) if step.is_guarded else shares


def _heads(op: FunctionBuilder, name: str, is_whole: bool) -> Value:
    heads_first = op("Transpose", op.inputs[name], **op.references(perm=f"{name}_perm"))
    if is_whole:  # A Slice would copy it, even if it is an encoder's cache.
        return heads_first
    first, end = op.outputs(2, "Split", op.read(f"{name}_heads"), num_outputs=2)
    return op("Slice", heads_first, first, end, [1])
