"""One run of `torch.export`, giving a stateless FX graph."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from quantize_tool.capture import pickling
from quantize_tool.capture import tracer_patches as patches
from quantize_tool.capture.backends import plain_flags
from quantize_tool.capture.cleanup import CONTEXT, clean
from quantize_tool.capture.node_settings import run_graph
from quantize_tool.capture.signature import CallSignature, Feed
from quantize_tool.capture.structure import tensors_in

FreeAxes = Mapping[str, Sequence[int]]
#: Given the traced inputs, makes a context that changes how the model is traced.
Patch = Callable[[Feed], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True)
class Trace:
    """`module(quantization, device, dtype, *state, *inputs)` gives the flat outputs."""

    module: fx.GraphModule
    #: For each state placeholder, the name of its tensor in the model.
    state_names: tuple[str, ...]

    @property
    def state_nodes(self) -> dict[fx.Node, str]:
        """The state placeholders, each with the name of its tensor."""
        return dict(zip(self._placeholders(), self.state_names, strict=False))

    @property
    def input_nodes(self) -> list[fx.Node]:
        return self._placeholders()[len(self.state_names) :]

    def _placeholders(self) -> list[fx.Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))[len(CONTEXT) :]

    def operands(self, state: Mapping[str, Tensor], feed: Feed, quantization: Any) -> list[Any]:
        tensors = [state[name] for name in self.state_names]
        like = next((t for t in tensors if t.is_floating_point()), torch.empty(0))
        return [quantization, like.device, like.dtype, *tensors, *feed.values()]

    def run(self, state: Mapping[str, Tensor], feed: Feed, quantization: Any) -> list[Tensor]:
        operands = self.operands(state, feed, quantization)
        return list(run_graph(self.module, operands, operands[CONTEXT.index("device")]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (pickling.store(self.module), self.state_names)


def _unpickled(graph: pickling.StoredGraph, state_names: tuple[str, ...]) -> Trace:
    return Trace(pickling.restore(graph), state_names)


@contextlib.contextmanager
def quiet_export() -> Iterator[None]:
    """Silence the exporters' advice to torch's own developers."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()), plain_flags():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


class _FlatCall(nn.Module):
    def __init__(self, model: nn.Module, signature: CallSignature, extra: Sequence[Patch]) -> None:
        super().__init__()
        self.model, self.signature, self.extra = model, signature, tuple(extra)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        feed = dict(zip(self.signature.names, tensors, strict=True))
        with patches.DataAsDetach(), patches.SimpleSizes(), contextlib.ExitStack() as stack:
            for patch in self.extra:
                stack.enter_context(patch(feed))
            return tuple(tensors_in(self.signature.call(self.model, feed)))


def dynamic_shapes(feed: Feed, free: FreeAxes) -> tuple[Any, ...]:
    return (tuple(dict.fromkeys(free[name], Dim.AUTO) for name in feed),)


def export_program(
    model: nn.Module,
    signature: CallSignature,
    feed: Feed,
    free: FreeAxes,
    extra: Sequence[Patch],
) -> torch.export.ExportedProgram:
    # Fresh tensors, since export marks its inputs and merges those that are one object.
    tensors = tuple(tensor.clone() for tensor in feed.values())
    with quiet_export(), patches.free_recurrent_length(), torch.enable_grad():
        return torch.export.export(
            _FlatCall(model, signature, extra),
            tensors,
            dynamic_shapes=dynamic_shapes(feed, free),
            strict=False,
        )


def trace_of(
    program: torch.export.ExportedProgram, aliases: Mapping[str, str], state: dict[str, Tensor]
) -> Trace:
    """Name each placeholder's tensor, merge tied ones, and add the graph's constants to `state`."""
    module = program.graph_module
    nodes: dict[str, fx.Node] = {}
    placeholders = module.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.target is None:
            continue
        name = aliases.get(spec.target.removeprefix("model."))
        if name is None:
            name = f"quantization.constant_{len(state)}"
            state[name] = torch.as_tensor(program.constants[spec.target]).detach()
        if name in nodes:
            node.replace_all_uses_with(nodes[name])
            module.graph.erase_node(node)
        else:
            nodes[name] = node
    clean(module)
    return Trace(module, tuple(nodes))
