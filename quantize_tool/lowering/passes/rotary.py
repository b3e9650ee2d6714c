"""Recognise a rotary embedding that turns the two halves of each head into each other."""

from typing import NamedTuple

import onnx_ir as ir

from quantize_tool.lowering.layer_graph import inputs_of, made_by, numbers_of, sizes_of


class Rotation(NamedTuple):
    """x · cos + Concat(-second half, first half) · sin, on `[batch, heads, tokens, size]`."""

    x: ir.Value
    #: cos and sin, which all heads share.
    angles: tuple[ir.Value, ir.Value]


def before_rotation(value: ir.Value) -> Rotation | None:
    total = made_by(value, "Add")
    terms = [made_by(term, "Mul") for term in total.inputs] if total else [None, None]
    if not terms[0] or not terms[1] or len(sizes_of(value)) != 4:
        return None
    (x, cos), (turned, sin), size = inputs_of(terms[0]), inputs_of(terms[1]), sizes_of(value)[3]
    joining = made_by(turned, "Concat")
    if not joining or len(joining.inputs) != 2 or joining.attributes.get_int("axis") not in (3, -1):
        return None
    negation = made_by(joining.inputs[0], "Neg")
    if (
        not negation
        or not isinstance(size, int)
        or size % 2
        or sizes_of(x)[:2] != sizes_of(value)[:2]
    ):
        return None
    halves = _columns(negation.inputs[0], x, size), _columns(joining.inputs[1], x, size)
    are_shared = all(
        sizes_of(y)[-3:-2] in ([], [1]) and sizes_of(y)[-1:] == [size] for y in (cos, sin)
    )
    is_turn = halves == (range(size // 2, size), range(size // 2))
    return Rotation(x, (cos, sin)) if is_turn and are_shared else None


def _columns(part: ir.Value | None, whole: ir.Value, size: int) -> range | None:
    """Those of `whole` that a Slice of its last axis takes to make `part`."""
    cut = made_by(part, "Slice")
    if not cut or cut.inputs[0] is not whole or len(cut.inputs) < 4:
        return None
    start, end, axis, *stride = map(numbers_of, cut.inputs[1:])
    if not start or not end or axis not in ([3], [-1]) or stride not in ([], [[1]]):
        return None
    return range(size)[start[0] : end[0]]
