"""The bodies of the ONNX functions of the attention and LayerNorm nodes."""

from onnx_ir import Value

from quantize_tool.formats.transformer import OPERANDS, Attention, LayerNorm
from quantize_tool.targets.function_builder import FunctionBuilder


def transformer_body(step: Attention | LayerNorm, op: FunctionBuilder, *inputs: Value) -> Value:
    if isinstance(step, LayerNorm):
        return op("LayerNormalization", *inputs, **op.references("epsilon"))
    query, key, value = (_heads(op, name) for name in OPERANDS)
    products = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = op("Mul", products, op.read("scale"))
    shares = op("Softmax", op("Add", scores, op.inputs["mask"]) if step.is_masked else scores)
    if step.is_guarded:
        shares = op("ThresholdedRelu", shares, alpha=0.0)
    return op("Transpose", op("MatMul", shares, value), **op.references(perm="output_perm"))


def _heads(op: FunctionBuilder, name: str) -> Value:
    first, end = op.outputs(2, "Split", op.read(f"{name}_heads"), num_outputs=2)
    heads_first = op("Transpose", op.inputs[name], **op.references(perm=f"{name}_perm"))
    return op("Slice", heads_first, first, end, [1])
