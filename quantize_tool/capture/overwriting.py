"""Keep a graph trainable where it overwrites an activation, as heads that decode in place do."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from quantize_tool.capture.node_settings import SAVES_COPIES
from quantize_tool.capture.nodes import mutates, writers_of
from quantize_tool.capture.probing import ModelProbe
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.tracing import Trace


class _Watcher(fx.Interpreter):
    """Records what each node saves for the backward pass, and that tensor's version."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.saved: list[tuple[fx.Node, Tensor, int]] = []

    def run_node(self, n: fx.Node) -> Any:
        def record(tensor: Tensor) -> None:
            alias = tensor.detach()
            alias.data = alias.new_empty(0)  # It still counts the tensor's versions, in no memory.
            self.saved.append((n, alias, tensor._version))

        with torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0)):
            return super().run_node(n)


def protect_saved_values(probe: ModelProbe, trace: Trace, feed: Feed) -> None:
    """Mark each node whose backward pass would fail, whichever parameters are trained later."""
    if not any(map(mutates, trace.module.graph.nodes)):
        return
    state = dict(probe.state)
    for node, name in trace.state_nodes.items():
        is_weight = isinstance(state[name], nn.Parameter) and state[name].is_floating_point()
        if is_weight and not writers_of(node):
            state[name] = state[name].detach().requires_grad_()
    watcher = _Watcher(trace.module)
    with torch.enable_grad(), probe.restoring():
        inputs = {
            name: x.detach().requires_grad_(x.is_floating_point()).clone()
            for name, x in feed.items()
        }
        watcher.run(*trace.operands(state, inputs, None), enable_io_processing=False)
        for node, tensor, version in watcher.saved:
            if tensor._version != version:
                node.meta[SAVES_COPIES] = True
