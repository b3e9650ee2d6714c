"""The tensors through which a fit can shift a layer's outputs."""

from collections import Counter
from typing import NamedTuple

from torch import fx

from quantize_tool.capture.nodes import arguments, bias_argument, example_shape, op_name
from quantize_tool.capture.site import Call
from quantize_tool.fitting.patches import sampler_for
from quantize_tool.graph.model import QuantizedModel


class Shift(NamedTuple):
    """A bias, or a BatchNorm's mean: the tensor's name, and the sign with which it acts."""

    tensor: str
    sign: int


def shifts_of(model: QuantizedModel) -> dict[str, Shift]:
    """By site, what shifts each of its output channels and nothing else, if anything does."""
    graph, sites = model.quantization.eval_graph, model.quantization.sites
    uses = Counter(call.site for call in graph.calls)
    plain = (c for c in graph.calls if uses[c.site] == 1 and sampler_for(c, sites[c.site]))
    found = {call.site: shift for call in plain if (shift := _shift_of(call))}
    return {name: Shift(graph.trace.state_nodes[n], sign) for name, (n, sign) in found.items()}


def _shift_of(call: Call) -> tuple[fx.Node, int] | None:
    users = list(call.node.users)
    candidates = [(bias_argument(call.node), 1)]
    is_along_channels = call.role.kind != "linear" or len(example_shape(call.node)) == 2
    if len(users) == 1 and op_name(users[0]) == "batch_norm" and is_along_channels:
        candidates.append((arguments(users[0])["running_mean"], -1))
    channels = example_shape(call.node)[-1 if call.role.kind == "linear" else 1]
    for node, sign in candidates:
        is_own = isinstance(node, fx.Node) and node.op == "placeholder" and len(node.users) == 1
        if is_own and isinstance(node, fx.Node) and example_shape(node) == (channels,):
            return node, sign
    return None
