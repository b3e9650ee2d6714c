"""One run of `torch.export`, giving a stateless FX graph."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from quantize_tool.capture import tracer_patches as patches
from quantize_tool.capture.cleanup import CONTEXT, clean
from quantize_tool.capture.signature import CallSignature, Feed
from quantize_tool.capture.structure import tensors_in
from quantize_tool.support.errors import InputError, first_line

FreeAxes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Trace:
    """`module(quantization, device, dtype, *state, *inputs)` gives the flat outputs."""

    module: fx.GraphModule
    #: For each state placeholder, the name of its tensor in the model.
    state_names: tuple[str, ...]

    @property
    def state_nodes(self) -> list[fx.Node]:
        return self._placeholders()[: len(self.state_names)]

    @property
    def input_nodes(self) -> list[fx.Node]:
        return self._placeholders()[len(self.state_names) :]

    def _placeholders(self) -> list[fx.Node]:
        return [node for node in self.module.graph.nodes if node.op == "placeholder"][
            len(CONTEXT) :
        ]

    def operands(self, state: Mapping[str, Tensor], feed: Feed, quantization: Any) -> list[Any]:
        tensors = [state[name] for name in self.state_names]
        like = next((t for t in tensors if t.is_floating_point()), torch.empty(0))
        return [quantization, like.device, like.dtype, *tensors, *feed.values()]


@contextlib.contextmanager
def quiet_export() -> Iterator[None]:
    """Silence the exporters' advice to torch's own developers."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


class _FlatCall(nn.Module):
    def __init__(self, model: nn.Module, signature: CallSignature, free_len: bool) -> None:
        super().__init__()
        self.model, self.signature, self.free_len = model, signature, free_len

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        feed = dict(zip(self.signature.names, tensors, strict=True))
        with (
            patches.DataAsDetach(),
            patches.SimpleSizes(),
            patches.symbolic_len() if self.free_len else contextlib.nullcontext(),
        ):
            return tuple(tensors_in(self.signature.call(self.model, feed)))


def dynamic_shapes(feed: Feed, free: FreeAxes) -> tuple[Any, ...]:
    return (tuple(dict.fromkeys(free[name], Dim.AUTO) for name in feed),)


def export_program(
    model: nn.Module, signature: CallSignature, feed: Feed, free: FreeAxes, free_len: bool
) -> torch.export.ExportedProgram:
    # Fresh tensors, since export marks its inputs and merges those that are one object.
    tensors = tuple(tensor.clone() for tensor in feed.values())
    with quiet_export(), patches.free_recurrent_length(), torch.enable_grad():
        return torch.export.export(
            _FlatCall(model, signature, free_len),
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


def explain_failure(error: Exception) -> InputError:
    own = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [
        f for f in frames if not f.filename.startswith(own) and "contextlib" not in f.filename
    ]
    where = (
        f" at {user_frames[-1].filename}:{user_frames[-1].lineno} (`{user_frames[-1].line}`)"
        if user_frames
        else ""
    )
    if isinstance(error, patches.IntricateSizeError):
        return InputError(f"The sizes computed{where} are too intricate to keep free.")
    if isinstance(error, patches.DataAssignmentError):
        return InputError(
            f"The model assigns to `.data`{where}, which a graph cannot hold. Write "
            "x = x + (value - x).detach(), or use the layers of quantize_tool.nn."
        )
    if "data-dependent" in str(error).lower() or "DataDependent" in type(error).__name__:
        return InputError(
            f"The model branches on a tensor's values{where}, which a fixed graph cannot do. "
            "Compute both sides and choose with torch.where."
        )
    return InputError(
        f"torch.export cannot capture the model{where}: {first_line(error)} "
        "Rewrite that step with tensor operations, or convert the part of the model before it."
    )
