"""The one table of operators that have a weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import fx

from quantize_tool.capture.nodes import arguments, op_name, tensor_of

LayerKind = Literal[
    "linear", "conv", "transposed conv", "embedding", "recurrent", "elementwise", "table"
]
#: The kinds that stay in float unless a recipe names them, or a fit for bits takes the tables.
OPTIONAL_KINDS = ("elementwise", "table")


@dataclass(frozen=True)
class Role:
    """Schema names of an operator's weight and input, and the weight's output-channel axis."""

    kind: LayerKind
    weight: str
    input: str | None = None
    channel_axis: int = 0
    #: True for a product that is no plain layer, such as one with a stack of experts. Its weight
    #: must be a parameter, though parts of it may be picked for each row.
    is_general: bool = False


_CONV = Role("conv", "weight", "input")
_TRANSPOSED = Role("transposed conv", "weight", "input", 1)
_CELL = (Role("recurrent", "w_ih"), Role("recurrent", "w_hh"))
_ROLES: dict[str, tuple[Role, ...]] = {
    "linear": (Role("linear", "weight", "input"),),
    "matmul": (Role("linear", "other", "self", 1), Role("linear", "self")),
    "mm": (Role("linear", "mat2", "self", 1), Role("linear", "self")),
    "addmm": (Role("linear", "mat2", "mat1", 1),),
    "embedding": (Role("embedding", "weight", "indices"),),
    "mul": (Role("elementwise", "other"), Role("elementwise", "self")),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "convolution"), (_CONV,)),
    **dict.fromkeys((f"conv_transpose{rank}d" for rank in (1, 2, 3)), (_TRANSPOSED,)),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (Role("recurrent", "params"),)),
    **dict.fromkeys(("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"), _CELL),
}

#: Steps that move or relabel a weight's values without computing new ones.
VIEWS = {"t", "transpose", "permute", "numpy_T", "mT", "view", "reshape", "flatten", "contiguous"}
VIEWS |= {"squeeze", "unsqueeze", "slice", "select", "narrow", "split", "split_with_sizes"}
VIEWS |= {"chunk", "unbind", "getitem", "detach", "alias", "clone"}
#: Steps that pick or repeat parts of a weight, perhaps as the inputs say.
PICKS = {"index", "index_select", "expand", "expand_as", "repeat"}
#: By operator: the names of the left and the right operand.
_BATCHED = {"matmul": ("self", "other"), "bmm": ("self", "mat2"), "baddbmm": ("batch1", "batch2")}


def _einsum_axes(equation: str) -> Iterator[int | None]:
    """For each operand, the last axis that only it gives to the result; None if none is summed."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    for term in left.split(","):
        kept = [c for c in term if (c in result if arrow else left.count(c) == 1)]
        own = [c for c in kept if left.count(c) == 1] or kept
        is_weight = "." not in term and 0 < len(kept) < len(term)
        yield term.index(own[-1]) if is_weight else None


def _general_operands(node: fx.Node) -> Iterator[tuple[str, Any, int | None]]:
    """Each operand's schema name, value and output axis."""
    name, named = op_name(node), arguments(node)
    if name == "einsum":
        for operand, axis in zip(named["tensors"], _einsum_axes(named["equation"]), strict=True):
            yield "tensors", operand, axis
    elif name == "tensordot":
        for side in ("other", "self"):
            rank = named[side].meta["val"].ndim
            kept = set(range(rank)) - {axis % rank for axis in named[f"dims_{side}"]}
            yield side, named[side], max(kept, default=None)
    elif name in _BATCHED:
        for side, from_end in zip(_BATCHED[name], (2, 1), strict=True):
            rank = named[side].meta["val"].ndim
            yield side, named[side], rank - from_end if rank > 2 else None


def weight_operands(node: fx.Node) -> Iterator[tuple[Role, fx.Node]]:
    """Each operand of the node that stands where a weight would."""
    for name, operand, axis in _general_operands(node):
        if axis is not None and operand.meta["val"].is_floating_point():
            yield Role("linear", name, None, axis, is_general=True), operand
    roles = _ROLES.get(op_name(node), ())
    named: dict[str, Any] = arguments(node) if roles else {}
    for role in (_TRANSPOSED,) if named.get("transposed") else roles:
        value = named.get(role.weight)
        for operand in value if isinstance(value, list) else [value]:
            tensor = tensor_of(operand)
            if operand is None or tensor is None or not tensor.is_floating_point():
                continue
            if tensor.ndim == 2 or (tensor.ndim > 0 and role.kind not in ("linear", "recurrent")):
                yield role, operand
