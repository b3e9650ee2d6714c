"""Write each Linear layer of 4 bits or fewer with a function that calls MatMulNBits."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from quantize_tool.formats.codecs.codec import Codec
from quantize_tool.formats.codecs.digits import Digits
from quantize_tool.formats.layers import STANDARD_DOMAIN, PackedLayer
from quantize_tool.lowering.layer_graph import LayerGraph
from quantize_tool.targets.function_builder import FunctionBuilder
from quantize_tool.targets.functions import codes_of, layer_body, row_array
from quantize_tool.targets.nodes import NodeWriter, write_steps

#: Inputs that share one 8-bit step. Smaller blocks are slower, and larger ones hardly faster.
BLOCK = 128
#: Rounds the inputs to 8 bits. Every other level multiplies in float, at float speed or less.
_ACCURACY_LEVEL = 4
#: The four bits that MatMulNBits reads as 0.
_ZERO_POINT = 8
#: The part of each code that one product sees, as the bounds to clip it to.
_PARTS = {"whole": (-7, 7), "positive": (0, 7), "negative": (-7, 0)}


def write(graph: LayerGraph) -> None:
    write_steps(graph, write_layer)


def write_layer(writer: NodeWriter, layer: PackedLayer, operands: Sequence[ir.Value]) -> ir.Node:
    if layer.kind != "Linear" or layer.weight.codec.top >= _ZERO_POINT:
        return writer.node(layer, STANDARD_DOMAIN, *operands)
    return writer.operator(
        STANDARD_DOMAIN,
        f"{layer.op_type}_nbits{1 + layer.weight.has_two_scales}",
        layer.name,
        writer.inputs(layer, *operands),
        layer.attributes() | {"N": layer.weight_shape[0], "K": layer.weight_shape[1]},
        partial(layer_body, layer, product=_sum_of_products),
    )


def _sum_of_products(op: FunctionBuilder, layer: PackedLayer, q: ir.Value) -> ir.Value:
    """MatMulNBits has one scale for both signs, so unequal scales take a product for each."""
    total, sizes = row_array(op, layer, "bias"), op.references("N", "K")
    for part in ["positive", "negative"] if layer.weight.has_two_scales else ["whole"]:
        name, body = f"Product_{layer.encoding}_{part}", partial(_product, layer.weight.codec, part)
        scale = row_array(op, layer, "negative_scale" if part == "negative" else "positive_scale")
        product = op.call(name, body, sizes, x=q, packed=op.inputs["packed"], scale=scale)
        total = op("Add", product, total)
    return total


def _product(
    codec: Codec, part: str, op: FunctionBuilder, x: ir.Value, packed: ir.Value, scale: ir.Value
) -> ir.Value:
    """`x` times one part of the codes, times a scale for each output channel."""
    blocks = op("Div", op("Add", op.read("K"), [BLOCK - 1]), [BLOCK])
    nibbles = _nibbles(op, codec, part, packed, blocks)
    scales = op("Reshape", op("Expand", op("Unsqueeze", scale, [1]), blocks), [-1])
    settings = {"bits": 4, "block_size": BLOCK, "accuracy_level": _ACCURACY_LEVEL}
    attributes = op.references("N", "K") | settings
    return op("MatMulNBits", x, nibbles, scales, domain="com.microsoft", **attributes)


def _nibbles(
    op: FunctionBuilder, codec: Codec, part: str, packed: ir.Value, blocks: ir.Value
) -> ir.Value:
    """The codes as `[N, blocks, BLOCK / 2]` bytes. Those past K meet inputs of zero."""
    if isinstance(codec, Digits) and codec.top == 1:
        nibbles = (np.clip(codec.levels, *_PARTS[part]) + _ZERO_POINT).astype(np.uint8)
        rows = codec.decode_nibbles(op, packed, op("Mul", blocks, [BLOCK // 2]), nibbles)
        return op("Reshape", rows, op("Concat", [0], blocks, [BLOCK // 2], axis=0))
    length = op("Unsqueeze", op.read("K"), [0])
    codes = op("Clip", codes_of(op, codec, packed, length), *map(np.int8, _PARTS[part]))
    missing = op("Sub", op("Mul", blocks, [BLOCK]), length)
    padded = op("Pad", codes, op("Concat", [0], [0], [0], missing, axis=0))
    levels = op("Cast", padded, to=ir.DataType.FLOAT)
    pairs = op("Reshape", levels, op("Concat", [0], blocks, [BLOCK // 2, 2], axis=0))
    signed = op("MatMul", pairs, np.array([1, 16], np.float32))
    return op("Cast", op("Add", signed, (1 + 16.0) * _ZERO_POINT), to=ir.DataType.UINT8)
