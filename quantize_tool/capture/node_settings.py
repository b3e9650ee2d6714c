"""Marks on the nodes that must run otherwise than the rest of their graph."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import mutates

#: The node stood in a block that switches autocast off.
NO_AUTOCAST = "no_autocast"
#: A later step overwrites what the node's backward pass needs, so that gets copies.
SAVES_COPIES = "saves_copies"
SETTINGS = (NO_AUTOCAST, SAVES_COPIES)


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_narrow else value


def call_node(
    node: fx.Node,
    args: Any,
    kwargs: Any,
    device: torch.device,
    stand_in: Callable[..., Any] | None = None,
) -> Any:
    """The result of a function node, or of its stand-in, on these values and under its settings."""
    assert callable(node.target)
    with contextlib.ExitStack() as stack:
        if NO_AUTOCAST in node.meta and _is_autocasting(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
            if not mutates(node) and not getattr(node.target, "is_view", False):
                args = fx.node.map_aggregate(args, _widened)
        if SAVES_COPIES in node.meta and torch.is_grad_enabled():
            hooks = torch.autograd.graph.saved_tensors_hooks
            stack.enter_context(hooks(lambda x: x.detach().clone(), lambda x: x))
        return (stand_in or node.target)(*args, **kwargs)


def _is_autocasting(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self.extra_traceback, self._device = False, device

    def run_node(self, n: fx.Node) -> Any:
        if n.op != "call_function":
            return super().run_node(n)
        return call_node(n, *self.fetch_args_kwargs_from_env(n), self._device)


def run_graph(module: fx.GraphModule, operands: list[Any], device: torch.device) -> Any:
    if any(setting in node.meta for node in module.graph.nodes for setting in SETTINGS):
        return _Interpreter(module, device).run(*operands, enable_io_processing=False)
    return module(*operands)
