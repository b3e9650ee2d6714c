"""Give a straight-through estimator to each hard decision that cuts parameters off."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from quantize_tool.capture import gradients
from quantize_tool.capture.custom_functions import is_inside
from quantize_tool.capture.gradients import CASTS, ROUNDING, SIGNS
from quantize_tool.capture.nodes import (
    arguments,
    op_name,
    reachable,
    source_line,
    tensor_of,
    value_users,
)
from quantize_tool.capture.tracing import Trace
from quantize_tool.schemes.estimators import SURROGATES, straight_through

_DIRECTIONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}


class _Decision(NamedTuple):
    """The arguments of `pass_gradient` that follow the value."""

    x: Any
    edge: Any
    slope: float
    estimator: str


def pass_gradient(value: Tensor, x: Any, edge: Any, slope: float, estimator: str) -> Tensor:
    """`value`, with `slope` times the estimator's gradient in `x - edge`."""
    surrogate = SURROGATES[estimator](x - edge) * slope
    return straight_through(value, surrogate.to(value.dtype))


def _is_float(node: Any) -> bool:
    return (tensor := tensor_of(node)) is not None and tensor.is_floating_point()


def _constant(value: Any) -> float | None:
    if op_name(value) == "neg":
        inner = _constant(value.args[0])
        return None if inner is None else -inner
    filled = {"ones_like": 1.0, "zeros_like": 0.0}.get(op_name(value))
    return value if isinstance(value, int | float) else filled


def _comparison(node: Any) -> _Decision | None:
    """The comparison that the node's value follows, through steps that pass no gradient."""
    name, named = op_name(node), arguments(node) if isinstance(node, fx.Node) else {}
    if name in _DIRECTIONS:
        sides = named.get("self"), named.get("other")
        return (
            _Decision(*sides, _DIRECTIONS[name], "clipped") if any(map(_is_float, sides)) else None
        )
    factor: float | None = None
    if name == "where":
        high, low = _constant(named.get("self")), _constant(named.get("other"))
        # Like a sign, a choice between -1 and +1 gets the slope 1.
        factor = None if high is None or low is None else 1 if high > low else -1
    elif name in CASTS or (name in ("add", "sub") and _constant(named.get("other")) is not None):
        factor = 1
    elif name == "mul":
        factor = _constant(named.get("other"))
    if factor is None or _is_float(node.args[0]) or not (inner := _comparison(node.args[0])):
        return None
    return inner._replace(slope=inner.slope * factor)


def _decision(node: fx.Node) -> _Decision | None:
    if not _is_float(node):
        return None
    if op_name(node) in ROUNDING | SIGNS:
        return _Decision(node.args[0], 0, 1, "identity" if op_name(node) in ROUNDING else "clipped")
    return _comparison(node)


def _operands(decision: _Decision) -> list[fx.Node]:
    return [operand for operand in decision[:2] if isinstance(operand, fx.Node)]


def _elementwise_sources(node: fx.Node) -> list[fx.Node]:
    is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return gradients.differentiable_inputs(node) if is_elementwise else []


def _cuts_off(
    node: fx.Node,
    beside: Sequence[fx.Node],
    decisions: Mapping[fx.Node, _Decision],
    parameters: Container[fx.Node],
) -> bool:
    """Whether one of the parameters leads to the decision, and not also to the operands beside it.

    In `x * (x.abs() >= t).float()` the gradient goes round the decision, which must stay as it is.
    """
    bypass = reachable(set(beside) - {node}, _elementwise_sources)

    def sources(step: fx.Node) -> set[fx.Node]:
        if step in decisions:
            return set(_operands(decisions[step])) - bypass
        return set(gradients.gradient_sources(step)) - bypass

    return any(found in parameters for found in reachable([node], sources))


def repair_gradients(
    trace: Trace, state: Mapping[str, Tensor], functions: Sequence[type]
) -> list[str]:
    """Also repairs the decisions inside `functions`, whose own backward the capture has lost."""
    graph = trace.module.graph
    decisions = {node: found for node in graph.nodes if (found := _decision(node))}
    if not decisions:
        return []
    unreached = gradients.unreached_parameters(trace, state)
    trainable = gradients.trainable_parameters(trace, state)

    def needs_repair(node: fx.Node, user: fx.Node) -> bool:
        if not is_inside(node, functions):
            return _cuts_off(node, _elementwise_sources(user), decisions, unreached)
        # A path outside the Function does not make up for the one through its backward.
        beside = _elementwise_sources(user) if is_inside(user, functions) else []
        return _cuts_off(node, beside, decisions, trainable)

    needy = [n for n in decisions if any(needs_repair(n, user) for user in value_users(n))]
    notes, reached = [], gradients.reached_nodes(graph)
    for node in reversed(needy):
        if node in reached:
            repaired = _attach_estimator(node, decisions[node])
            reached |= reachable([repaired], gradients.gradient_sources)
            notes.append(_note(node, decisions[node]))
    trace.module.recompile()
    return notes[::-1]


def _attach_estimator(node: fx.Node, decision: _Decision) -> fx.Node:
    graph = node.graph
    if op_name(node) in ROUNDING | SIGNS:
        with graph.inserting_before(node):
            # A copy, as the decision may overwrite its input in place.
            node.update_arg(0, graph.call_function(torch.ops.aten.clone.default, (decision.x,)))
        node.all_input_nodes[0].meta["val"] = node.meta["val"]
    with graph.inserting_after(node):
        repaired = graph.call_function(pass_gradient)
    node.replace_all_uses_with(repaired)
    repaired.args = (node, *decision)
    repaired.meta["val"] = node.meta["val"]
    return repaired


def _note(node: fx.Node, decision: _Decision) -> str:
    what = op_name(node) if op_name(node) in ROUNDING | SIGNS else "comparison"
    where = source_line(node)
    return f"Repaired a dead gradient: the {what}{where} got the {decision.estimator} estimator."
