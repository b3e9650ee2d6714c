"""Small questions about FX nodes of ATen calls."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import fx

_T = TypeVar("_T")


def op_name(node: Any) -> str:
    """`relu` for aten.relu and aten.relu_ alike; a Python function's name; else empty."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return ""
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(packet, "__name__", "")).removesuffix("_")


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by their schema names, defaults included."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return {}
    schema = node.target._schema.arguments
    named = {argument.name: argument.default_value for argument in schema}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def bias_argument(node: fx.Node) -> Any:
    """What a layer's operator adds to its result; None if nothing."""
    return arguments(node).get("self" if op_name(node) == "addmm" else "bias")


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    position = list(arguments(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def tensor_of(node: Any) -> torch.Tensor | None:
    """The shape-and-type stand-in that capture recorded for the node's value."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value if isinstance(value, torch.Tensor) else None


def example_shape(node: fx.Node) -> tuple[int, ...]:
    """The node's shape for the example input; -1 where that depends on tensor values."""
    sizes = [size if isinstance(size, int) else size.node.hint for size in node.meta["val"].shape]
    return tuple(-1 if size is None else int(size) for size in sizes)


def source_frames(node: fx.Node) -> list[tuple[str, int]]:
    trace = node.meta.get("stack_trace") or ""
    return [(file, int(line)) for file, line in re.findall(r'File "(.+?)", line (\d+)', trace)]


def source_line(node: fx.Node) -> str:
    """The words " at FILE:LINE" for the innermost forward method, if that is known."""
    return "".join(f" at {Path(file).name}:{line}" for file, line in source_frames(node)[-1:])


def reachable(starts: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> set[_T]:
    """The starts, and all that `neighbours` leads to from them."""
    found, pending = set(), list(starts)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(neighbours(node))
    return found


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes, and all that they are computed from."""
    return reachable(nodes, lambda node: node.all_input_nodes)


def aliases_of(node: fx.Node) -> set[fx.Node]:
    """The node and the views of its memory, without those that `detach` has cut off."""

    def views(source: fx.Node) -> list[fx.Node]:
        return [
            user
            for user in source.users
            if isinstance(user.target, torch._ops.OpOverload) and user.target.is_view
            if user.args[0] is source and op_name(user) != "detach"
        ]

    return reachable([node], views)


def writers_of(value: fx.Node) -> set[fx.Node]:
    """The nodes that write to the value's memory, under whatever name."""

    def passes_on(node: fx.Node) -> list[fx.Node]:
        # In eval mode, dropout returns its input. `getitem` picks from a split's views.
        is_alias = getattr(node.target, "is_view", False) or "dropout" in op_name(node)
        is_part = op_name(node) == "getitem" and bool(passes_on(node.all_input_nodes[0]))
        return node.all_input_nodes[:1] if is_alias or is_part or mutates(node) else []

    def neighbours(node: fx.Node) -> list[fx.Node]:
        return [*passes_on(node), *(user for user in node.users if node in passes_on(user))]

    return set(filter(mutates, reachable([value], neighbours)))


def in_place_updates(parameter: fx.Node) -> set[fx.Node]:
    """The steps by which forward itself changes a parameter, as in `weight.data.clamp_(-1, 1)`."""
    steps: set[fx.Node] = set()
    for detached in (user for user in parameter.users if op_name(user) == "detach"):
        if writers := [u for u in detached.users if mutates(u) and u.args[0] is detached]:
            steps |= {detached, *writers}
    return steps


def value_users(node: fx.Node) -> list[fx.Node]:
    """Users that read more than the node's shape."""
    return [user for user in node.users if op_name(user) not in _SHAPE_READERS]


_SHAPE_READERS = {"sym_size", "sym_numel", "sym_stride"}


def copy_module(module: fx.GraphModule) -> fx.GraphModule:
    """A copy whose graph can be edited; nodes keep their names and metadata."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph)
