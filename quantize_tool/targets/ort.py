"""The `ort` target: Linear layers of 4 bits or fewer run as onnxruntime's own MatMulNBits.

The nodes hold the same packed arrays as in a portable file. Only their function differs: it repacks
the codes to four bits, which onnxruntime folds at load, and never makes a float weight.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.layers import NODE_INPUTS, STANDARD_DOMAIN, PackedLayer
from quantize_tool.formats.packing import unpack
from quantize_tool.formats.weight_formats import WEIGHT_FORMATS, Encoding
from quantize_tool.lowering.layer_graph import LayerGraph
from quantize_tool.targets.functions import CONTRIB_DOMAIN, code_functions, function, layer_body
from quantize_tool.targets.nodes import NodeWriter, write_steps

#: Inputs that share one 8-bit step. Smaller blocks are slower, and larger ones hardly faster.
BLOCK = 128
#: Rounds the inputs to 8 bits. Every other level multiplies in float, at float speed or less.
_ACCURACY_LEVEL = 4
#: The part of each code that one product sees, as the bounds to clip it to.
_PARTS = {"whole": (-7, 7), "positive": (0, 7), "negative": (-7, 0)}


def write(graph: LayerGraph) -> None:
    write_steps(graph, write_layer)


def write_layer(writer: NodeWriter, layer: PackedLayer, operands: Sequence[ir.Value]) -> ir.Node:
    if layer.kind != "Linear" or layer.encoding == "int8":
        return writer.node(layer, STANDARD_DOMAIN, *operands)
    # MatMulNBits has one scale for both signs, so unequal scales take a product for each.
    is_symmetric = np.array_equal(layer.positive_scale, layer.negative_scale)
    parts = ["whole"] if is_symmetric else ["positive", "negative"]
    op_type = f"{layer.op_type}_nbits{len(parts)}"
    attributes = layer.attributes() | {"N": layer.weight_shape[0], "K": layer.weight_shape[1]}

    def functions() -> list[onnx.FunctionProto]:
        body = layer_body(layer, _sum_of_products(layer.encoding, parts))
        own = function(STANDARD_DOMAIN, op_type, NODE_INPUTS, attributes, body)
        helpers = code_functions(layer.encoding) if len(layer.format.levels) > 3 else []
        return [*helpers, *(_product(layer.encoding, part) for part in parts), own]

    writer.define(STANDARD_DOMAIN, op_type, functions)
    inputs = writer.inputs(layer, *operands)
    return ir.node(op_type, inputs, attributes, domain=STANDARD_DOMAIN, name=layer.name)


def _sum_of_products(encoding: Encoding, parts: Sequence[str]) -> str:
    lines, total = [], "bias"
    for part in parts:
        scale = "negative_scale" if part == "negative" else "positive_scale"
        result = "{biased}" if part == parts[-1] else f"{part}_sum"
        lines.append(f"""{part} = {STANDARD_DOMAIN}.Product_{encoding}_{part}
                <N: int = @N, K: int = @K>({{q}}, packed, {scale})
            {result} = Add({part}, {total})""")
        total = result
    return "\n".join(lines)


def _nibble_tables(encoding: Encoding, part: str) -> NDArray[np.uint8]:
    """`tables[i][byte]` is what the i-th byte of a group gives to the group's 4-bit codes.

    A ternary byte ends in the middle of an output byte, so those are grouped in pairs.
    """
    per_byte = WEIGHT_FORMATS[encoding].digits_per_byte
    count, group = WEIGHT_FORMATS[encoding].base ** per_byte, 1 + per_byte % 2
    codes = unpack(np.arange(count, dtype=np.uint8)[:, None], per_byte, encoding)
    nibbles = np.zeros((group, count, group * per_byte), np.uint8)
    for place in range(group):
        # 8 is the zero point that MatMulNBits assumes.
        nibbles[place, :, place * per_byte :][:, :per_byte] = codes.clip(*_PARTS[part]) + 8
    return np.asarray(nibbles[..., 0::2] | nibbles[..., 1::2] << 4, np.uint8)


def _repack(encoding: Encoding, part: str) -> str:
    """Define `nibbles`, as `[N, blocks, BLOCK / 2]` bytes. Codes past K meet inputs of zero."""
    if len(WEIGHT_FORMATS[encoding].levels) > 3:
        return _repack_codes(encoding, part)
    tables = _nibble_tables(encoding, part)
    group, count, width = tables.shape
    lines = [
        f"""block_bytes = Constant<value_ints = [{BLOCK // 2}]>()
        row_bytes = Mul(blocks, block_bytes)
        group_bytes = Constant<value_ints = [{width}]>()
        spare = Constant<value_ints = [{width - 1}]>()
        generous = Add(row_bytes, spare)
        groups = Div(generous, group_bytes)
        group = Constant<value_ints = [{group}]>()
        needed = Mul(groups, group)
        present = Shape<start = 1>(packed)
        missing = Sub(needed, present)
        pads = Concat<axis = 0>(zero, zero, zero, missing)
        padded = Pad(packed, pads)"""
    ]
    for place, table in enumerate(tables):
        values = ", ".join(map(str, table.flat))
        lines.append(f"""start{place} = Constant<value_ints = [{place}]>()
            bytes{place} = Slice(padded, start{place}, needed, one, group)
            index{place} = Cast<to = 6>(bytes{place})
            table{place} = Constant<value = uint8[{count}, {width}] {{{values}}}>()
            share{place} = Gather(table{place}, index{place})""")
    if group == 2:
        lines.append("both = BitwiseOr(share0, share1)")
    lines.append(f"""flat = Flatten({"both" if group == 2 else "share0"})
        rows = Slice(flat, zero, row_bytes, one)
        shape = Concat<axis = 0>(zero, blocks, block_bytes)
        nibbles = Reshape(rows, shape)""")
    return "\n".join(lines)


def _repack_codes(encoding: Encoding, part: str) -> str:
    """Define `nibbles` by way of the unpacked codes, for formats that no table of bytes covers."""
    least, most = _PARTS[part]
    return f"""count = Unsqueeze(length, zero)
        codes = {STANDARD_DOMAIN}.Codes_{encoding}(packed, count)
        least = Constant<value = int8 {{{least}}}>()
        most = Constant<value = int8 {{{most}}}>()
        clipped = Clip(codes, least, most)
        needed = Mul(blocks, block)
        missing = Sub(needed, count)
        pads = Concat<axis = 0>(zero, zero, zero, missing)
        padded = Pad(clipped, pads)
        levels = Cast<to = 1>(padded)
        pair = Constant<value_ints = [{BLOCK // 2}, 2]>()
        shape = Concat<axis = 0>(zero, blocks, pair)
        pairs = Reshape(levels, shape)
        places = Constant<value_floats = [1.0, 16.0]>()
        signed = MatMul(pairs, places)
        zero_points = Constant<value_float = {8 + 8 * 16}.0>()
        bytes = Add(signed, zero_points)
        nibbles = Cast<to = 2>(bytes)"""


def _product(encoding: Encoding, part: str) -> onnx.FunctionProto:
    """`x` times one part of the codes, times a scale for each output channel."""
    sizes = f"""zero = Constant<value_ints = [0]>()
        one = Constant<value_ints = [1]>()
        length = Constant<value_int: int = @K>()
        slack = Constant<value_ints = [{BLOCK - 1}]>()
        reach = Add(length, slack)
        block = Constant<value_ints = [{BLOCK}]>()
        blocks = Div(reach, block)"""
    multiply = f"""column = Unsqueeze(scale, one)
        repeated = Expand(column, blocks)
        all = Constant<value_ints = [-1]>()
        scales = Reshape(repeated, all)
        y = {CONTRIB_DOMAIN}.MatMulNBits<N: int = @N, K: int = @K, bits = 4, block_size = {BLOCK},
            accuracy_level = {_ACCURACY_LEVEL}>(x, nibbles, scales)"""
    name, body = f"Product_{encoding}_{part}", [sizes, _repack(encoding, part), multiply]
    return function(STANDARD_DOMAIN, name, ["x", "packed", "scale"], ["N", "K"], body)
