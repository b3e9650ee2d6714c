"""A graph as plain data. FX's own pickling traces the code again, and loses shapes and names."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from quantize_tool.capture.node_settings import SETTINGS

_KEPT_META = ("stack_trace", *SETTINGS)


@dataclass(frozen=True)
class _NodeName:
    name: str


@dataclass(frozen=True)
class _Operator:
    """The path of an operator under `torch.ops`."""

    path: str


@dataclass(frozen=True)
class _TensorFacts:
    """What is known of a tensor's value: its sizes for the example, its strides and its type."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class StoredGraph:
    nodes: list[tuple[str, str, Any, Any, dict[str, Any]]]
    #: The bodies of `torch.cond` and the like.
    parts: dict[str, "StoredGraph"]


def _example_value(value: Any) -> Any:
    """A size that depends on tensor values has no example, and counts as 1."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 1 if value.node.hint is None else value.node.hint
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, int | float) else None
    shape, strides = (tuple(map(_example_value, sizes)) for sizes in (value.shape, value.stride()))
    return _TensorFacts(shape, strides, value.dtype)


def _stored(value: Any) -> Any:
    if isinstance(value, torch._ops.OpOverload):
        return _Operator(str(value))
    if isinstance(value, torch._ops.HigherOrderOperator):
        return _Operator(f"higher_order.{value.name()}")
    return _NodeName(value.name) if isinstance(value, fx.Node) else value


def store(module: fx.GraphModule) -> StoredGraph:
    nodes, parts = [], {}
    for node in module.graph.nodes:
        meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        if "val" in node.meta:
            meta["val"] = fx.node.map_aggregate(node.meta["val"], _example_value)
        call = fx.node.map_aggregate((node.args, node.kwargs), _stored)
        nodes.append((node.name, node.op, _stored(node.target), call, meta))
        if node.op == "get_attr":
            part = module.get_submodule(str(node.target))
            assert isinstance(part, fx.GraphModule)
            parts[str(node.target)] = store(part)
    return StoredGraph(nodes, parts)


def restore(stored: StoredGraph) -> fx.GraphModule:
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}

    def restored(value: Any) -> Any:
        if isinstance(value, _Operator):
            return functools.reduce(getattr, value.path.split("."), torch.ops)
        if isinstance(value, _TensorFacts):
            return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
        return nodes[value.name] if isinstance(value, _NodeName) else value

    for name, op, target, call, meta in stored.nodes:
        args, kwargs = fx.node.map_aggregate(call, restored)
        nodes[name] = graph.create_node(op, restored(target), args, dict(kwargs), name)
        nodes[name].meta = {key: fx.node.map_aggregate(v, restored) for key, v in meta.items()}
    parts: dict[str, nn.Module] = {name: restore(part) for name, part in stored.parts.items()}
    return fx.GraphModule(parts, graph)
