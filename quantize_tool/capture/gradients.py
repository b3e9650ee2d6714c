"""Find the parameters that no gradient reaches.

This reads the graph's structure, because a zero-initialised BatchNorm fools a numeric test.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, fx, nn

from quantize_tool.capture.cleanup import FROM_NO_GRAD
from quantize_tool.capture.nodes import (
    aliases_of,
    in_place_updates,
    mutates,
    op_name,
    reachable,
    tensor_of,
)
from quantize_tool.capture.tracing import Trace

ROUNDING = {"round", "floor", "ceil", "trunc"}
SIGNS = {"sign", "sgn", "heaviside"}
CASTS = {"to", "_to_copy", "type_as"}
_FLAT = ROUNDING | SIGNS | {"detach", "zeros_like", "ones_like", "full_like", "empty_like"}
_FLAT |= {"rand_like", "randn_like", "new_zeros", "new_ones", "new_full", "new_empty", "bernoulli"}
#: Their second tensor gives only a type or a shape.
_FIRST_ONLY = CASTS | {"view_as", "reshape_as", "expand_as"}


def differentiable_inputs(node: fx.Node) -> list[fx.Node]:
    tensor = tensor_of(node)
    is_discrete = tensor is not None and not (tensor.is_floating_point() or tensor.is_complex())
    if op_name(node) in _FLAT or is_discrete or isinstance(node.meta.get("val"), torch.SymInt):
        return []
    return node.all_input_nodes[:1] if op_name(node) in _FIRST_ONLY else node.all_input_nodes


def gradient_sources(node: fx.Node) -> list[fx.Node]:
    """The nodes that its gradient goes to, with writes into its views, as in `out[:, t] = h`."""
    views = aliases_of(node) - {node}
    writers = [w for view in views for w in view.users if mutates(w) and w.args[0] is view]
    return [*differentiable_inputs(node), *writers]


def reached_nodes(graph: fx.Graph) -> set[fx.Node]:
    return reachable([graph.output_node()], gradient_sources)


def trainable_parameters(trace: Trace, state: Mapping[str, Tensor]) -> dict[fx.Node, str]:
    return {
        node: name
        for node, name in trace.state_nodes.items()
        if isinstance(state[name], nn.Parameter) and state[name].requires_grad
    }


def unreached_parameters(trace: Trace, state: Mapping[str, Tensor]) -> dict[fx.Node, str]:
    reached = reached_nodes(trace.module.graph)
    return {n: name for n, name in trainable_parameters(trace, state).items() if n not in reached}


def lift_no_grad(trace: Trace, state: Mapping[str, Tensor]) -> list[str]:
    """Ignore `no_grad` where it leaves nothing to train, as on a forward written for inference."""
    graph = trace.module.graph
    updates = {step for node in trace.state_nodes for step in in_place_updates(node)}
    barriers = [node for node in graph.nodes if FROM_NO_GRAD in node.meta and node not in updates]
    past_decisions = reachable(
        [graph.output_node()], lambda node: [] if node in barriers else node.all_input_nodes
    )
    if not barriers or past_decisions & trainable_parameters(trace, state).keys():
        return []
    for node in barriers:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    trace.module.recompile()
    return ["The model computes its outputs under no_grad, which fine-tuning ignores."]
