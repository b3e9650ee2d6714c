"""Fuse attention with the Concats of its cache, any repeat of its keys, and any rotary embedding.

It starts from `Attention` steps. One whose keys or values come in another way stays as it is.
"""

import onnx_ir as ir

from quantize_tool.formats.decoder import CachedAttention
from quantize_tool.formats.transformer import HEADS_FIRST, TOKENS_FIRST, Attention
from quantize_tool.lowering.layer_graph import (
    Edge,
    LayerGraph,
    inputs_of,
    made_by,
    numbers_of,
    sizes_of,
)
from quantize_tool.lowering.passes.rotary import before_rotation


def has_cache(graph: LayerGraph) -> bool:
    """Whether it has attention, and gives back some input with more tokens."""
    if any(graph.steps(CachedAttention)):
        return True
    has_softmax = any(made_by(node.outputs[0], "Softmax") for node in graph.nodes)
    has_attention = has_softmax or any(graph.steps(Attention))
    return has_attention and any(map(_appending, graph.model.graph.outputs))


def fuse_caches(graph: LayerGraph) -> None:
    for node, attention in graph.steps(Attention):
        _fuse(graph, node, attention)
    graph.remove_unused()
    # Another reader of a cache may stand before the attention that now gives it.
    graph.model.graph.sort()


def _fuse(graph: LayerGraph, node: ir.Node, attention: Attention) -> None:
    query, key, value, *mask = inputs_of(node)
    asked, *held = attention.operands
    keys, values = _appending(_unrepeated(key)), _appending(_unrepeated(value))
    if not keys or not values or keys is values or {x.perm for x in held} != {HEADS_FIRST}:
        return
    (past_key, key), (past_value, value) = inputs_of(keys), inputs_of(values)
    _, key_heads, _, size = sizes_of(past_key)
    if not isinstance(key_heads, int) or not isinstance(size, int) or asked.end % key_heads:
        return
    # The kernel counts the keys by the mask, and broadcasts no key over the batch.
    has_even_mask = bool(mask) and sizes_of(mask[0])[-1:] in ([], [1])
    batches = {sizes_of(x)[0] for x in (past_key, past_value)} | {sizes_of(query)[asked.perm[0]]}
    if has_even_mask or len(batches) > 1 or sizes_of(past_value)[1::2] != [key_heads, size]:
        return
    angles: tuple[ir.Value, ...] = ()
    turns = [before_rotation(x) for x in (query, key)] if asked.perm == HEADS_FIRST else [None] * 2
    if turns[0] and turns[1] and turns[0].angles == turns[1].angles:
        query, key, angles = turns[0].x, turns[1].x, turns[0].angles
    operands = (query, asked.perm, asked.end), (key, HEADS_FIRST, key_heads)
    rows, starts = zip(
        *(
            _as_rows(graph, node, x, perm, heads * size)
            for x, perm, heads in (*operands, (value, HEADS_FIRST, key_heads))
        ),
        strict=True,
    )
    step = CachedAttention(
        (asked.end, key_heads),
        size,
        starts,
        attention.scale,
        attention.is_masked,
        attention.is_guarded,
        is_rotary=bool(angles),
    )
    batch, _, tokens, _ = (sizes_of(query)[axis] for axis in asked.perm)
    edges = [Edge(ir.DataType.FLOAT, ir.Shape([batch, tokens, asked.end * size]))]
    edges += [graph.edge(concat.outputs[0]) for concat in (keys, values)]
    y, *presents = graph.add(node, step, [*rows, past_key, past_value, *mask, *angles], *edges)
    for concat, present in zip((keys, values), presents, strict=True):
        graph.redirect(concat.outputs[0], present)
    _give_result(graph, node, y, [asked.end, size], attention.output_perm)


def _appending(value: ir.Value) -> ir.Node | None:
    """The Concat that makes this value of an input of the graph and further tokens."""
    concat = made_by(value, "Concat")
    if not concat or len(concat.inputs) != 2 or concat.attributes.get_int("axis") not in (2, -2):
        return None
    past = inputs_of(concat)[0]
    is_cache = (
        past.is_graph_input() and past.dtype == ir.DataType.FLOAT and len(sizes_of(past)) == 4
    )
    return concat if is_cache and value.is_graph_output() else None


def _unrepeated(value: ir.Value) -> ir.Value:
    """What `value` is made of by repeating each head in turn; or else itself."""
    merging = made_by(value, "Reshape")
    repeating = merging and made_by(merging.inputs[0], "Expand")
    opening = repeating and made_by(repeating.inputs[0], "Unsqueeze")
    if not repeating or not opening or numbers_of(opening.inputs[1]) not in ([2], [-3]):
        return value
    source = inputs_of(opening)[0]
    before, wide, after = map(sizes_of, (source, repeating.outputs[0], value))
    if (len(before), len(wide), len(after)) != (4, 5, 4) or not isinstance(wide[2], int):
        return value
    is_same = before[:2] == wide[:2] and (before[0], before[3]) == (after[0], after[3])
    is_repeat = isinstance(before[1], int) and after[1] == before[1] * wide[2]
    return source if is_same and is_repeat else value


def _as_rows(
    graph: LayerGraph, before: ir.Node, x: ir.Value, perm: tuple[int, ...], width: int
) -> tuple[ir.Value, int]:
    """A tensor `[batch, tokens, columns]` that holds `x`, and its first column there.

    A Transpose by `perm` makes `x` `[batch, heads, tokens, size]`.
    """
    perm = tuple(perm[axis] for axis in TOKENS_FIRST)
    if (swap := made_by(x, "Transpose")) and (order := swap.attributes.get_ints("perm")):
        x, perm = inputs_of(swap)[0], tuple(order[axis] for axis in perm)
    if perm != HEADS_FIRST:
        x = _transposed(graph, before, x, perm)
    elif (cut := made_by(x, "Reshape")) and sizes_of(inputs_of(cut)[0]) == [
        *sizes_of(x)[:2],
        width,
    ]:
        return _among_columns(inputs_of(cut)[0])
    return graph.operator(before, "Reshape", x, [0, 0, width]), 0


def _among_columns(x: ir.Value) -> tuple[ir.Value, int]:
    """Look back through a Split or a Slice of the last axis."""
    if (split := made_by(x, "Split")) and split.attributes.get_int("axis") in (2, -1):
        widths = [sizes_of(part)[-1:] for part in split.outputs[: x.index()]]
        if all(width and isinstance(width[0], int) for width in widths):
            return inputs_of(split)[0], sum(width[0] for width in widths)
    if (cut := made_by(x, "Slice")) and len(cut.inputs) > 3:
        start, _, axis, *stride = map(numbers_of, cut.inputs[1:])
        if axis in ([2], [-1]) and stride in ([], [[1]]) and start and start[0] >= 0:
            return inputs_of(cut)[0], start[0]
    return x, 0


def _give_result(
    graph: LayerGraph, node: ir.Node, y: ir.Value, heads: list[int], perm: tuple[int, ...]
) -> None:
    """Let those that read the heads of `node` read `y`, in which they lie side by side."""
    result = node.outputs[0]
    joining = graph.only_reader(result, "Reshape")
    if perm == TOKENS_FIRST and joining and joining.outputs[0].shape == y.shape:
        return graph.redirect(joining.outputs[0], y)
    cut = graph.operator(node, "Reshape", y, [0, 0, *heads])
    order = tuple(TOKENS_FIRST[axis] for axis in perm)
    cut = cut if order == HEADS_FIRST else _transposed(graph, node, cut, order)
    cut.dtype, cut.shape = ir.DataType.FLOAT, result.shape
    return graph.redirect(result, cut)


def _transposed(graph: LayerGraph, before: ir.Node, x: ir.Value, perm: tuple[int, ...]) -> ir.Value:
    return graph.add(before, ir.node("Transpose", [], {"perm": perm}), [x], Edge(None, None))[0]
