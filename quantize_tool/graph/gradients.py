"""Find parameters that no gradient reaches, and repair the steps that cut them off.

This reads the graph's structure, because a zero-initialised BatchNorm fools a numeric test.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from quantize_tool.graph.calling import Feed
from quantize_tool.graph.nodes import arguments, op_name, reachable, source_frames, tensor_of
from quantize_tool.graph.tracing import Trace
from quantize_tool.schemes.estimators import SURROGATES, straight_through

_ROUNDING = {"round", "floor", "ceil", "trunc"}
_SIGNS = {"sign", "sgn", "heaviside"}
_FLAT = _ROUNDING | _SIGNS | {"detach", "zeros_like", "ones_like", "full_like", "empty_like"}
_FLAT |= {"rand_like", "randn_like", "new_zeros", "new_ones", "new_full", "new_empty"}
_CASTS = {"to", "_to_copy", "type_as"}
_DIRECTIONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}


def pass_gradient(value: Tensor, x: Any, edge: Any, slope: Any, estimator: str) -> Tensor:
    """`value`, with `slope` times the estimator's gradient in `x - edge`."""
    surrogate = SURROGATES[estimator](x - edge) * slope
    return straight_through(value, surrogate.to(value.dtype))


def _differentiable_inputs(node: fx.Node) -> list[fx.Node]:
    tensor = tensor_of(node)
    if op_name(node) in _FLAT or (tensor is not None and not tensor.is_floating_point()):
        return []
    if isinstance(node.meta.get("val"), torch.SymInt):
        return []
    return node.all_input_nodes[:1] if op_name(node) in _CASTS else node.all_input_nodes


def _reached(graph: fx.Graph) -> set[fx.Node]:
    def sources(node: fx.Node) -> list[fx.Node]:
        # A write into a view, as in `out[:, t] = h`, passes gradient though nothing uses its result.
        writers = [w for view in node.users for w in view.users if _writes_into(w, view)]
        return [*_differentiable_inputs(node), *writers]

    return reachable([graph.output_node()], sources)


def _writes_into(node: fx.Node, view: fx.Node) -> bool:
    return op_name(node) in ("copy", "add") and not node.users and node.args[0] is view


def _unreached(trace: Trace, state: Mapping[str, Tensor]) -> dict[fx.Node, str]:
    reached = _reached(trace.module.graph)
    return {
        node: name
        for node, name in zip(trace.state_nodes, trace.state_names, strict=True)
        if isinstance(state[name], nn.Parameter) and state[name].requires_grad
        if node not in reached
    }


def unreached_parameters(trace: Trace, state: Mapping[str, Tensor]) -> list[str]:
    return list(_unreached(trace, state).values())


def _estimator_for(node: fx.Node) -> tuple[Any, Any, Any, str] | None:
    """The arguments of `pass_gradient` after the value, if the node is a hard decision."""
    name, tensor = op_name(node), tensor_of(node)
    if tensor is None or not tensor.is_floating_point() or not node.args:
        return None
    if name in _ROUNDING | _SIGNS:
        return node.args[0], 0, 1, "identity" if name in _ROUNDING else "clipped"
    test = node.args[0]
    if not isinstance(test, fx.Node) or op_name(test) not in _DIRECTIONS:
        return None
    direction = _DIRECTIONS[op_name(test)]
    if name == "where":
        levels = [_constant(arguments(node).get(side)) for side in ("self", "other")]
        if levels[0] is None or levels[1] is None:
            return None
        return *test.args[:2], direction * (1 if levels[0] > levels[1] else -1), "clipped"
    return (*test.args[:2], direction, "clipped") if name in _CASTS else None


def _constant(value: Any) -> float | None:
    if op_name(value) == "neg":
        inner = _constant(value.args[0])
        return None if inner is None else -inner
    filled = {"ones_like": 1.0, "zeros_like": 0.0}.get(op_name(value))
    return value if isinstance(value, int | float) else filled


def custom_functions(outputs: Sequence[Tensor]) -> list[type]:
    """The `autograd.Function` classes that computed the outputs. Capture drops their backward."""
    seen, pending = set(), [tensor.grad_fn for tensor in outputs]
    while pending:
        step = pending.pop()
        if step is not None and step not in seen:
            seen.add(step)
            pending += [source for source, _ in step.next_functions]
    classes = {vars(type(step)).get("_forward_cls") for step in seen}
    return sorted((found for found in classes if found), key=lambda found: found.__name__)


def _inside(node: fx.Node, functions: Sequence[Any]) -> bool:
    codes = [getattr(function.forward, "__code__", None) for function in functions]
    lines = {(c.co_filename, line) for c in codes if c for _, _, line in c.co_lines()}
    return any(frame in lines for frame in source_frames(node))


def repair(trace: Trace, state: Mapping[str, Tensor], functions: Sequence[type]) -> list[str]:
    """Give an estimator to each decision that cuts parameters off or lost its own backward."""
    graph = trace.module.graph
    decisions = {node: found for node in graph.nodes if (found := _estimator_for(node))}
    if not decisions:
        return []

    def onward(node: fx.Node) -> list[fx.Node]:
        return [
            user
            for user in node.users
            if node in _differentiable_inputs(user)
            or user in decisions
            or op_name(user) in _DIRECTIONS
        ]

    cut_off = reachable(_unreached(trace, state), onward)
    needy = [node for node in decisions if node in cut_off or _inside(node, functions)]
    notes, reached = [], _reached(graph)
    for node in reversed(needy):
        if node not in reached:
            continue
        x, *rest = decisions[node]
        with graph.inserting_before(node):
            # A copy, as the decision may overwrite its input in place.
            source = graph.call_function(torch.ops.aten.clone.default, (node.args[0],))
        with graph.inserting_after(node):
            repaired = graph.call_function(pass_gradient)
        node.replace_all_uses_with(repaired)
        repaired.args = (node, source if x is node.args[0] else x, *rest)
        source.meta["val"] = repaired.meta["val"] = node.meta["val"]
        reached |= reachable([repaired], _differentiable_inputs)
        what = op_name(node) if op_name(node) in _FLAT else "comparison"
        where = "".join(f" at {Path(file).name}:{line}" for file, line in source_frames(node)[-1:])
        notes.append(f"Repaired a dead gradient: the {what}{where} got the {rest[-1]} estimator.")
    graph.eliminate_dead_code()
    trace.module.recompile()
    return notes[::-1]


def compare(
    trace: Trace,
    state: Mapping[str, Tensor],
    feed: Feed,
    outputs: Sequence[Tensor],
    functions: Sequence[type],
) -> list[str]:
    """Name the parameters whose gradient in the graph differs from that in the model."""
    parameters = {name: tensor for name, tensor in state.items() if tensor.requires_grad}

    def gradients_of(results: Sequence[Tensor]) -> list[Tensor]:
        torch.manual_seed(1)
        terms = [(out * torch.randn_like(out)).sum() for out in results if out.requires_grad]
        if not terms:
            return [torch.zeros_like(parameter) for parameter in parameters.values()]
        total = torch.stack(terms).sum()
        return list(torch.autograd.grad(total, list(parameters.values()), materialize_grads=True))

    names = ", ".join(function.__name__ for function in functions)
    with torch.enable_grad():
        try:
            expected = gradients_of(outputs)
        except Exception:
            return [f"The backward of {names} fails, so its forward is differentiated instead."]
        torch.manual_seed(0)
        found = gradients_of(trace.module(*trace.operands(state, feed, None)))
    differing = [
        name
        for name, left, right in zip(parameters, expected, found, strict=True)
        if (left - right).norm() > 1e-3 * left.norm() + 1e-7
    ]
    if not differing:
        return []
    return [
        f"Capture drops the backward of {names}, and the gradients of {', '.join(differing[:5])}"
        f"{' and others' * (len(differing) > 5)} now differ. To keep your own rule, write it as "
        "value.detach() + (surrogate - surrogate.detach())."
    ]
