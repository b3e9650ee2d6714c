"""Fuse attention into one step: its two products, scale, mask and softmax, and their Transposes.

It finds both what the exporter writes for `scaled_dot_product_attention` and attention written by
hand, on `[batch, heads, tokens, size]`. Anything else stays as it is.
"""

from typing import Any

import onnx_ir as ir

from quantize_tool.formats.transformer import HEADS_FIRST, Attention, Heads
from quantize_tool.lowering.layer_graph import LayerGraph, constant_of, inputs_of, made_by

_LAST_TWO_SWAPPED = (0, 1, 3, 2)


def fuse_attention(graph: LayerGraph) -> None:
    graph.remove_unused()  # Such as the IsNaN of a simplified guard, which would count as a reader.
    for node in graph.nodes:
        if made_by(node.outputs[0], "Softmax") and node.attributes.get_int("axis", -1) in (-1, 3):
            _fuse(graph, node)
    graph.remove_unused()


def _fuse(graph: LayerGraph, softmax: ir.Node) -> None:
    guard = graph.only_reader(softmax.outputs[0], "ThresholdedRelu")
    shares = (guard or softmax).outputs[0]
    mixing, scores = graph.only_reader(shares, "MatMul"), _scores(graph, inputs_of(softmax)[0])
    if mixing is None or scores is None or mixing.inputs[0] is not shares:
        return
    if guard and guard.attributes.get_float("alpha", 1.0) != 0:
        return
    product, scale, mask = scores
    mask = [value for value in mask if not _masks_nothing(value)]
    # The second product's operand is the key with its last two axes swapped.
    starts = (HEADS_FIRST, _LAST_TWO_SWAPPED, HEADS_FIRST)
    values = [*inputs_of(product), inputs_of(mixing)[1]]
    sources, perms, factors = zip(*map(_source, values, starts), strict=True)
    shapes = [_shape(source, perm) for source, perm in zip(sources, perms, strict=True)]
    result, output_perm = mixing.outputs[0], HEADS_FIRST
    if (same := graph.only_reader(result, "Reshape")) and same.outputs[0].shape == result.shape:
        result = same.outputs[0]
    if (after := graph.only_reader(result, "Transpose")) and _perm(after)[3:] == (3,):
        result, output_perm = after.outputs[0], _perm(after)
    if not all(shapes) or factors[2] != 1 or result.dtype != ir.DataType.FLOAT:
        return
    # The node's result has the query's shape: neither a mask nor the values may change it.
    if list(result.shape or ()) != [shapes[0][axis] for axis in output_perm]:
        return
    step = Attention(
        tuple(Heads(perm, 0, shape[1]) for perm, shape in zip(perms, shapes, strict=True)),
        output_perm,
        scale * factors[0] * factors[1],
        is_masked=bool(mask),
        is_guarded=guard is not None,
    )
    graph.redirect(result, graph.add(mixing, step, [*sources, *mask], graph.edge(result))[0])


def _scores(graph: LayerGraph, value: ir.Value) -> tuple[ir.Node, float, list[ir.Value]] | None:
    """The product of queries and keys, its factor and any mask, if only the softmax reads them."""
    choices: list[list[ir.Value]] = [[value]]
    if (add := made_by(value, "Add")) and len(graph.readers(value)) == 1:
        choices = [inputs_of(add), inputs_of(add)[::-1]]
    for scores, *mask in choices:
        scale = 1.0
        while len(graph.readers(scores)) == 1:
            if product := made_by(scores, "MatMul"):
                return product, scale, mask
            if (scaled := _scaled(scores)) is None:
                break
            scores, scale = scaled[0], scale * scaled[1]
    return None


def _masks_nothing(mask: ir.Value) -> bool:
    """Hugging Face writes the want of a mask as zeros wherever a position is at least 0."""
    if not (choice := made_by(mask, "Where")) or not _is_zero(choice.inputs[1]):
        return False
    test = made_by(_unshaped(inputs_of(choice)[0]), "GreaterOrEqual")
    if not test or not _is_zero(test.inputs[1]):
        return False
    positions = made_by(_unshaped(inputs_of(test)[0]), "Range")
    if not positions:
        return False
    start, _, step = inputs_of(positions)
    return _is_zero(start) and bool(constant_of(step) == 1)


def _is_zero(value: ir.Value | None) -> bool:
    return value is not None and (array := constant_of(value)) is not None and not array.any()


def _unshaped(value: ir.Value) -> ir.Value:
    while node := made_by(value, "Expand") or made_by(value, "Unsqueeze"):
        value = inputs_of(node)[0]
    return value


def _scaled(value: ir.Value) -> tuple[ir.Value, float] | None:
    """The other operand and the factor, if `value` is a multiple by a constant scalar."""
    node = made_by(value, "Mul") or made_by(value, "Div")
    if node is None:
        return None
    operands = inputs_of(node)
    for x, other in [operands, operands[::-1]][: 1 + (node.op_type == "Mul")]:
        number = constant_of(other)
        if number is not None and number.size == 1 and number.ndim <= 1 and number.item() != 0:
            return x, number.item() if node.op_type == "Mul" else 1 / number.item()
    return None


def _source(value: ir.Value, perm: tuple[int, ...]) -> tuple[ir.Value, tuple[int, ...], float]:
    """Look back through Transposes and scalar factors, as far as the last axis can stay last.

    Returns a tensor, a perm and a factor that together give `Transpose(value, perm)`.
    """
    factor, found = 1.0, (value, perm, 1.0)
    while True:
        if scaled := _scaled(value):
            value, factor = scaled[0], factor * scaled[1]
        elif (transposed := _transposed(value)) and len(transposed[1]) == 4:
            value, perm = transposed[0], tuple(transposed[1][axis] for axis in perm)
        else:
            return found
        if _shape(value, perm):
            found = value, perm, factor


def _transposed(value: ir.Value) -> tuple[ir.Value, tuple[int, ...]] | None:
    """A Transpose's input and perm. The exporter swaps a key's axes between two Reshapes."""
    if node := made_by(value, "Transpose"):
        return inputs_of(node)[0], _perm(node)
    back = made_by(value, "Reshape")
    swap = back and made_by(back.inputs[0], "Transpose")
    flat = swap and made_by(swap.inputs[0], "Reshape")
    if not back or not swap or not flat or _perm(swap) != (0, 2, 1):
        return None
    key = inputs_of(flat)[0]
    sizes = list(key.shape or ())
    if len(sizes) != 4 or _sizes(inputs_of(flat)[1])[1:] != sizes[2:]:
        return None
    is_swap = _sizes(inputs_of(back)[1]) == [sizes[axis] for axis in _LAST_TWO_SWAPPED]
    return (key, _LAST_TWO_SWAPPED) if is_swap else None


def _sizes(value: ir.Value) -> list[Any]:
    """The numbers and named sizes in a computed shape; `[None]` for a part that is not known."""
    if (numbers := constant_of(value)) is not None:
        return list(numbers.ravel().tolist())
    if node := made_by(value, "Concat"):
        return [size for part in inputs_of(node) for size in _sizes(part)]
    if (node := made_by(value, "Shape")) and (shape := inputs_of(node)[0].shape) is not None:
        return list(shape)[node.attributes.get_int("start") : node.attributes.get_int("end")]
    if node := made_by(value, "Slice"):
        whole, *bounds = map(_sizes, inputs_of(node))
        if None not in whole and len(bounds) == 2 and all(type(b[0]) is int for b in bounds):
            return whole[bounds[0][0] : bounds[1][0]]
    return [None]


def _perm(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(transpose.attributes.get_ints("perm", ()))


def _shape(value: ir.Value, perm: tuple[int, ...]) -> list[Any]:
    """The shape after a Transpose by `perm`. Empty unless the node can take such an operand."""
    if value.shape is None or len(value.shape) != 4 or perm[3] != 3:
        return []
    shape = [value.shape[axis] for axis in perm]
    is_known = not value.shape.has_unknown_dim()
    return shape if is_known and isinstance(shape[1], int) else []
