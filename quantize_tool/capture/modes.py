"""Trace a model in eval and in train mode, and check each graph against the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from quantize_tool.capture import dynamic
from quantize_tool.capture.batch_axis import TRACED_ROWS, find_batch_axes, with_rows
from quantize_tool.capture.probing import Probe
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.structure import Slot, map_leaves, take_tensors
from quantize_tool.capture.tracing import FreeAxes, Trace, explain_failure, export_program, trace_of
from quantize_tool.support.errors import InputError


@dataclass(frozen=True)
class Mode:
    """The float graph of one mode, and the structure that its outputs go back into."""

    trace: Trace
    template: Any
    output_names: tuple[str, ...]


class ModeTracer:
    """`evaluation` comes first: it settles the free axes that `training` uses."""

    def __init__(self, probe: Probe, feed: Feed, notes: list[str]) -> None:
        self.probe, self.notes = probe, notes
        self.batch_axes = find_batch_axes(feed, probe.outputs)
        self.feed = with_rows(feed, self.batch_axes, TRACED_ROWS)
        self.free: FreeAxes = {}
        self._free_len = False

    def evaluation(self) -> Mode:
        """`len(x)` fixes the batch in silence, so a graph that fails its check is traced again."""
        for free_len in (False, True):
            self._free_len = free_len
            trace = self._freest_trace()
            sizes = dynamic.free_sizes(trace, self.feed, self.batch_axes)
            problem = self._batch_problem(trace, sizes)
            if problem is None:
                self.free = self._faithful_axes(trace, sizes)
                return self._mode(trace)
        assert problem is not None
        raise problem

    def _freest_trace(self) -> Trace:
        """With every axis free, or else the batch alone."""
        batch_only = {n: [self.batch_axes[n]] if n in self.batch_axes else [] for n in self.feed}
        everything = {
            name: [axis for axis, size in enumerate(x.shape) if size > 1]
            for name, x in self.feed.items()
        }
        try:
            return self._trace(everything)
        except Exception as error:
            if everything == batch_only:
                raise explain_failure(error) from error
            self.notes.append(f"Only the batch size is free. {explain_failure(error)}")
        try:
            return self._trace(batch_only)
        except Exception as error:
            raise explain_failure(error) from error

    def training(self, evaluation: Mode) -> Mode:
        self.probe.model.train()
        try:
            trace = self._trace(self.free)
            sizes = dynamic.free_sizes(trace, self.feed, self.batch_axes)
            kept = {axis for size in sizes for axis in size.axes}
            if kept >= {(name, axis) for name, axes in self.free.items() for axis in axes}:
                return self._mode(trace)
            cause = "It fixes an input size."
        except Exception as error:
            cause = str(explain_failure(error))
        finally:
            self.probe.model.eval()
        self.notes.append(f"Training uses eval mode, as train mode cannot be captured. {cause}")
        return evaluation

    def _trace(self, free: FreeAxes) -> Trace:
        probe = self.probe
        program = export_program(probe.model, probe.signature, self.feed, free, self._free_len)
        return trace_of(program, probe.aliases, probe.state)

    def _mode(self, trace: Trace) -> Mode:
        template, outputs = take_tensors(self.probe.result(self.feed), "output")
        map_leaves(_check_output, template)
        if not outputs:
            raise InputError("The model returns no tensor. Return its result from forward.")
        return Mode(trace, template, tuple(outputs))

    def _disagreement(self, trace: Trace, size: dynamic.FreeSize) -> int | None:
        captured = partial(self.probe.trace_outputs, trace)
        return dynamic.first_disagreement(size, self.feed, self.probe.outputs, captured)

    def _batch_problem(self, trace: Trace, sizes: Sequence[dynamic.FreeSize]) -> InputError | None:
        expected = self.probe.outputs(self.feed)
        if not dynamic.outputs_match(expected, self.probe.trace_outputs(trace, self.feed)):
            return InputError(
                "The captured graph does not compute what the model does. Compute with "
                "torch operators alone, and not through NumPy or Python numbers."
            )
        batch = next((size for size in sizes if size.is_batch), None)
        if batch is None or set(batch.axes) != set(self.batch_axes.items()):
            return InputError(
                "The model fixes its batch size when captured. Use x.shape[0] or -1 for it, "
                "and do not loop over the rows in Python."
            )
        if (rows := self._disagreement(trace, batch)) is not None:
            return InputError(
                f"The model computes something else for a batch of {rows} than for one of "
                f"{batch.example}. Remove the branch on the batch size from forward."
            )
        return None

    def _faithful_axes(self, trace: Trace, sizes: Sequence[dynamic.FreeSize]) -> FreeAxes:
        free: dict[str, list[int]] = {name: [] for name in self.feed}
        for size in sizes:
            if not (size.is_batch or dynamic.accepts_another(size, self.feed, self.probe.outputs)):
                continue
            if size.is_batch or self._disagreement(trace, size) is None:
                for name, axis in size.axes:
                    free[name].append(axis)
            else:
                axes = " and ".join(f"axis {axis} of {name}" for name, axis in size.axes)
                self.notes.append(f"The size of {axes} is fixed, as the model branches on it.")
        return {name: sorted(axes) for name, axes in free.items()}


def _check_output(path: str, leaf: Any) -> None:
    if not isinstance(leaf, Slot | int | float | str | None):
        raise InputError(
            f"The model returns a {type(leaf).__name__} (at '{path}'). Return tensors, "
            "or tuples, lists, dicts or dataclasses of them."
        )
