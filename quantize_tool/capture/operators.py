"""The one table of operators that have a weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import fx

from quantize_tool.capture.nodes import arguments, op_name, tensor_of

Kind = Literal["linear", "conv", "transposed conv", "embedding", "recurrent", "elementwise"]


@dataclass(frozen=True)
class Role:
    """Schema names of an operator's weight and input, and the weight's output-channel axis."""

    kind: Kind
    weight: str
    input: str | None = None
    channel_axis: int = 0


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


def weight_operands(node: fx.Node) -> Iterator[tuple[Role, fx.Node]]:
    """Each operand of the node that stands where a weight would."""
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
