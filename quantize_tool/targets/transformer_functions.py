"""The ONNX functions of the attention and LayerNorm nodes."""

import onnx

from quantize_tool.formats.layers import KERNEL_DOMAIN
from quantize_tool.formats.transformer import OPERANDS, Attention, LayerNorm
from quantize_tool.targets.functions import function


def transformer_functions(step: Attention | LayerNorm) -> list[onnx.FunctionProto]:
    if isinstance(step, Attention):
        inputs, body = [*OPERANDS, *["mask"] * step.is_masked], _attention(step)
    else:
        inputs = ["x", "gain", "bias"]
        body = ["y = LayerNormalization<epsilon: float = @epsilon>(x, gain, bias)"]
    return [function(KERNEL_DOMAIN, step.op_type, inputs, step.attributes(), body)]


def _attention(step: Attention) -> list[str]:
    lines = ["axis = Constant<value_ints = [1]>()"]
    for name in OPERANDS:
        lines.append(f"""{name}_range = Constant<value_ints: ints = @{name}_heads>()
            {name}_first, {name}_end = Split<num_outputs = 2>({name}_range)
            {name}_all = Transpose<perm: ints = @{name}_perm>({name})
            {name}_own = Slice({name}_all, {name}_first, {name}_end, axis)""")
    lines.append("""columns = Transpose<perm = [0, 1, 3, 2]>(key_own)
        products = MatMul(query_own, columns)
        factor = Constant<value_float: float = @scale>()
        scores = Mul(products, factor)""")
    lines.append(
        "masked = Add(scores, mask) shares = Softmax(masked)"
        if step.is_masked
        else "shares = Softmax(scores)"
    )
    lines.append(
        "known = ThresholdedRelu<alpha = 0.0>(shares) mixed = MatMul(known, value_own)"
        if step.is_guarded
        else "mixed = MatMul(shares, value_own)"
    )
    return [*lines, "y = Transpose<perm: ints = @output_perm>(mixed)"]
