"""Capture a model in eval and in train mode, and check the graphs against the model."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.errors import InputError, first_line
from quantize_tool.graph import dynamic, gradients
from quantize_tool.graph.calling import Calling, Feed, InputSpec, resize
from quantize_tool.graph.copying import OwnQuantizer, copy_model, named_state
from quantize_tool.graph.sites import Site, find_sites, unquantizable
from quantize_tool.graph.structure import Slot, map_leaves, take_tensors, tensors_in
from quantize_tool.graph.tracing import (
    FreeAxes,
    Trace,
    explain_failure,
    export_program,
    plain_attention,
    trace_of,
)


@dataclass(frozen=True)
class Mode:
    """The float graph of one mode, and the structure that its outputs go back into."""

    trace: Trace
    template: Any
    output_names: tuple[str, ...]


@dataclass(frozen=True)
class Capture:
    """All that is known of a model but its values. It never changes, so copies share it."""

    calling: Calling
    inputs: tuple[InputSpec, ...]
    evaluation: Mode
    training: Mode
    sites: dict[str, Site]
    #: Weights that no quantizer can take: name -> (count, reason).
    left_alone: dict[str, tuple[int, str]]
    saved_names: frozenset[str]
    unreached: tuple[str, ...]
    notes: tuple[str, ...]
    own_quantizers: dict[str, OwnQuantizer] = field(repr=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Capture":
        return self


def capture(
    model: nn.Module, example: Any, trainable: bool = True
) -> tuple[Capture, dict[str, Tensor]]:
    """The capture, and the model's tensors by name. Parameters still share the model's memory."""
    notes: list[str] = []
    model, own_quantizers = copy_model(model, notes)
    with torch.random.fork_rng(), plain_attention():
        capturer = _Capturer(model, example, notes)
        training = evaluation = capturer.evaluation()
        if trainable and capturer.can_switch_mode:
            training = capturer.training(evaluation)
        capturer.repair_gradients(evaluation, training)
    state, aliases = capturer.state, capturer.aliases
    sites = find_sites(evaluation.trace, state, aliases)
    inputs = [InputSpec.of(name, x, capturer.free[name]) for name, x in capturer.feed.items()]
    captured = Capture(
        capturer.calling,
        tuple(inputs),
        evaluation,
        training,
        sites,
        unquantizable(evaluation.trace, state, sites),
        frozenset(model.state_dict()),
        tuple(gradients.unreached_parameters(training.trace, state)),
        tuple(dict.fromkeys(notes)),
        own_quantizers,
    )
    return captured, state


class _Capturer:
    def __init__(self, model: nn.Module, example: Any, notes: list[str]) -> None:
        self.model, self.notes = model, notes
        self.calling = Calling(model, example)
        self.state, self.aliases = named_state(model)
        self.strict = False
        try:
            model.eval()
            self.can_switch_mode = True
        except NotImplementedError:
            self.can_switch_mode = False
            notes.append("An exported program trains in the mode that it was saved in.")
        device = next((tensor.device for tensor in self.state.values()), torch.device("cpu"))
        self.feed = {n: x.detach().to(device) for n, x in self.calling.feed(example).items()}
        self._run_example()
        self.batched = self._widen_batch()
        self.free: FreeAxes = {}

    def _run(self, feed: Feed) -> Any:
        """Call the model without changing its buffers or the feed."""
        saved = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        try:
            with torch.no_grad():
                return self.calling.call(self.model, {n: x.clone() for n, x in feed.items()})
        finally:
            for name, buffer in saved.items():
                self.state[name].copy_(buffer)

    def _run_example(self) -> None:
        shapes = ", ".join(f"{n} {list(x.shape)} {x.dtype}" for n, x in self.feed.items())
        if not all(tensor.numel() for tensor in self.feed.values()):
            raise InputError(f"The example inputs are empty ({shapes}). Give at least one row.")
        try:
            self._run(self.feed)
        except Exception as error:
            raise InputError(
                f"The model does not run on inputs of this shape ({shapes}): {first_line(error)} "
                "Give inputs shaped like those it was trained on, with the batch first."
            ) from error

    def _widen_batch(self) -> list[str]:
        """Bring the batch to 2 rows, since export fixes an axis of size 1. Name what has one."""
        rows = next((len(x) for x in self.feed.values() if x.ndim), None)
        candidates = [name for name, x in self.feed.items() if x.ndim and len(x) == rows]
        # A square mask can have as many rows as the batch by chance.
        for count in range(len(candidates), 0, -1):
            for size in (2, 3):
                feed = self.feed | {n: resize(self.feed[n], 0, size) for n in candidates[:count]}
                if size != rows:
                    break
            with contextlib.suppress(Exception):
                self._run(feed)
                self.feed = feed
                return candidates[:count]
        raise InputError(
            f"The model runs only on a batch of {rows}. Put the batch on the first axis of its "
            "inputs, and take the batch size from x.shape[0] instead of writing it into forward."
        )

    def _trace(self, free: FreeAxes) -> Trace:
        program = export_program(self.model, self.calling, self.feed, free, self.strict)
        return trace_of(program, self.aliases, self.state)

    def _mode(self, trace: Trace) -> Mode:
        template, outputs = take_tensors(self._run(self.feed), "output")

        def check(path: str, leaf: Any) -> None:
            if not isinstance(leaf, Slot | int | float | str | None):
                raise InputError(
                    f"The model returns a {type(leaf).__name__} (at '{path}'). Return tensors, "
                    "or tuples, lists, dicts or dataclasses of them."
                )

        map_leaves(check, template)
        if not outputs:
            raise InputError("The model returns no tensor. Return its result from forward.")
        return Mode(trace, template, tuple(outputs))

    def _run_trace(self, trace: Trace, feed: Feed) -> list[Tensor]:
        state = {n: t if isinstance(t, nn.Parameter) else t.clone() for n, t in self.state.items()}
        with torch.no_grad():
            return list(trace.module(*trace.operands(state, feed, None)))

    def _runners(self, trace: Trace) -> tuple[dynamic.Runner, dynamic.Runner]:
        """The model and the graph, with the same random numbers for each."""

        def original(feed: Feed) -> list[Tensor]:
            torch.manual_seed(0)
            return tensors_in(self._run(feed))

        def captured(feed: Feed) -> list[Tensor]:
            torch.manual_seed(0)
            return self._run_trace(trace, {name: x.clone() for name, x in feed.items()})

        return original, captured

    def evaluation(self) -> Mode:
        """Try every axis free, then the batch alone. `len(x)` needs the strict tracer."""
        batch_only = {name: [0] if name in self.batched else [] for name in self.feed}
        everything = {
            name: [axis for axis, size in enumerate(x.shape) if size > 1]
            for name, x in self.feed.items()
        }
        failures: list[InputError] = []
        for self.strict in (False, True):
            for free in (everything, batch_only):
                try:
                    trace = self._trace(free)
                except Exception as error:
                    failures.append(explain_failure(error))
                    failures[-1].__cause__ = error
                    continue
                sizes = dynamic.free_sizes(trace, self.feed)
                if problem := self._batch_problem(trace, sizes):
                    failures.append(problem)
                    break
                self._keep_faithful_axes(trace, sizes)
                return self._mode(trace)
        raise failures[0]

    def _batch_problem(self, trace: Trace, sizes: Sequence[dynamic.FreeSize]) -> InputError | None:
        original, captured = self._runners(trace)
        if not dynamic.agree(original(self.feed), captured(self.feed)):
            return InputError(
                "The captured graph does not compute what the model does. Remove Python-side "
                "state and randomness from forward in eval mode."
            )
        batch = next((size for size in sizes if (self.batched[0], 0) in size.axes), None)
        if batch is None:
            return InputError(
                "The model fixes its batch size when captured. Use x.shape[0] or -1 for it, "
                "and do not loop over the rows in Python."
            )
        if (rows := dynamic.first_disagreement(batch, self.feed, original, captured)) is not None:
            return InputError(
                f"The model computes something else for a batch of {rows} than for one of "
                f"{batch.example}. Remove the branch on the batch size from forward."
            )
        return None

    def _keep_faithful_axes(self, trace: Trace, sizes: Sequence[dynamic.FreeSize]) -> None:
        free: dict[str, list[int]] = {name: [] for name in self.feed}
        original, captured = self._runners(trace)
        for size in sizes:
            is_batch = (self.batched[0], 0) in size.axes
            if not is_batch and not dynamic.accepts_another(size, self.feed, original):
                continue
            if is_batch or not dynamic.first_disagreement(size, self.feed, original, captured):
                for name, axis in size.axes:
                    free[name].append(axis)
            else:
                axes = " and ".join(f"axis {axis} of {name}" for name, axis in size.axes)
                self.notes.append(f"The size of {axes} is fixed, as the model branches on it.")
        self.free = {name: sorted(axes) for name, axes in free.items()}

    def training(self, evaluation: Mode) -> Mode:
        self.model.train()
        try:
            trace = self._trace(self.free)
            kept = {axis for size in dynamic.free_sizes(trace, self.feed) for axis in size.axes}
            if kept >= {(name, axis) for name, axes in self.free.items() for axis in axes}:
                return self._mode(trace)
            cause = "It fixes an input size."
        except Exception as error:
            cause = str(explain_failure(error))
        finally:
            self.model.eval()
        self.notes.append(f"Training uses eval mode, as train mode cannot be captured. {cause}")
        return evaluation

    def repair_gradients(self, evaluation: Mode, training: Mode) -> None:
        buffers = {n: t.clone() for n, t in self.state.items() if not isinstance(t, nn.Parameter)}
        with torch.enable_grad():
            torch.manual_seed(0)
            feed = {name: x.clone() for name, x in self.feed.items()}
            outputs = tensors_in(self.calling.call(self.model, feed))
        functions = gradients.custom_functions(outputs)
        for trace in {id(mode): mode.trace for mode in (evaluation, training)}.values():
            self.notes += gradients.repair(trace, self.state, functions)
        if functions:
            self.notes += gradients.compare(
                evaluation.trace, self.state, self.feed, outputs, functions
            )
        for name, buffer in buffers.items():
            self.state[name].detach().copy_(buffer)
