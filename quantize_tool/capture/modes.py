"""Trace a model in eval and in train mode, and check each graph against the model."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from quantize_tool.capture import dynamic
from quantize_tool.capture import tracer_patches as patches
from quantize_tool.capture.batch_axis import TRACED_ROWS, find_batch_axes, with_rows
from quantize_tool.capture.conditions import Axis, Condition, Recorder
from quantize_tool.capture.nodes import example_shape, tensor_of
from quantize_tool.capture.probing import ModelProbe
from quantize_tool.capture.randomness import without_regularisers
from quantize_tool.capture.refusals import explain_failure, place_in
from quantize_tool.capture.signature import Feed, resize
from quantize_tool.capture.size_limits import SizeFinding, SizeLimit, find_limit, name_axes
from quantize_tool.capture.structure import Slot, map_leaves, take_tensors
from quantize_tool.capture.tracing import FreeAxes, Patch, Trace, export_program, trace_of
from quantize_tool.support.errors import InputError

SavedSizes = Mapping[str, Sequence[tuple[int, int | None]]]
Findings = dict[dynamic.FreeSize, SizeFinding]


@dataclass(frozen=True)
class Mode:
    """The float graph of one mode, and the structure that its outputs go back into."""

    trace: Trace
    template: Any
    output_names: tuple[str, ...]


class ModeTracer:
    """Traces each mode of one model. Call `evaluation` first: it settles the free axes."""

    def __init__(self, probe: ModelProbe, feed: Feed, notes: list[str], ranges: SavedSizes) -> None:
        """`ranges` are those of an exported program, whose graph no longer shows its branches."""
        self.probe, self.notes, self._ranges = probe, notes, ranges
        self.batch_axes, self.output_axes = find_batch_axes(feed, probe.outputs)
        self.feed = with_rows(feed, self.batch_axes, TRACED_ROWS)
        self.free: FreeAxes = {}
        self.limits: list[SizeLimit] = []
        self.telling_sizes: list[tuple[tuple[Axis, ...], int]] = []
        self._patches: list[Patch] = []
        self._reversed: set[Any] = set()
        #: Of the latest trace.
        self._conditions: list[Condition] = []
        self._traced_axes: FreeAxes = {}
        probe.outdate_caches(self.feed, self._other_sizes())

    def _other_sizes(self) -> Iterator[Feed]:
        """Feeds with another batch, first with their images' sides doubled, then their length."""
        longer = with_rows(self.feed, self.batch_axes, TRACED_ROWS + 1)
        for axes in (slice(2, None), slice(1, 2), slice(0)):
            other = dict(longer)
            for name, x in longer.items():
                for axis in set(range(x.ndim)[axes]) - {self.batch_axes.get(name)}:
                    other[name] = resize(other[name], axis, 2 * x.shape[axis])
            if axes.stop == 0 or any(other[name] is not longer[name] for name in longer):
                yield other

    def evaluation(self) -> Mode:
        """The checked eval graph. A failed one is traced again, as `len(x)` may fix the batch."""
        for free_len in (False, True):
            if free_len:
                self._patches.append(lambda _: patches.symbolic_len())
            trace = self._freest_trace()
            findings = self._findings(trace)
            problem = self._batch_problem(trace, findings)
            if problem is None:
                trace, findings = self._with_branches_kept(trace, findings)
                self._settle_axes(findings)
                return self._mode(trace)
        assert problem is not None
        message, rows = problem
        raise InputError(message.format(where=self._place_that_rules_out(rows) if rows else ""))

    def _place_that_rules_out(self, rows: int) -> str:
        stack: list[traceback.FrameSummary] = []
        name, axis = next(iter(self.batch_axes.items()))
        self._patches.append(lambda feed: patches.LineFinder(feed[name].shape[axis], rows, stack))
        with contextlib.suppress(Exception):  # The refusal stands without its line.
            self._trace(self._batch_only())
        return place_in(stack)

    def _batch_only(self) -> FreeAxes:
        return {n: [self.batch_axes[n]] if n in self.batch_axes else [] for n in self.feed}

    def _freest_trace(self) -> Trace:
        """A trace with every axis free, or else the batch alone."""
        batch_only = self._batch_only()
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

    def agree(self, evaluation: Mode, training: Mode) -> bool:
        """Whether train mode gives eval mode's outputs, but for noise and batch statistics."""
        if training is evaluation:
            return True
        probe, calm = self.probe, without_regularisers(training.trace)
        before = probe.trace_outputs(evaluation.trace, self.feed)
        with torch.no_grad(), probe.restoring():
            found = [output.clone() for output in probe.call_trace(calm, self.feed)]
            # A train step may first refine an estimate that eval mode reads, as spectral norm does.
            after = probe.trace_outputs(evaluation.trace, self.feed)
        # Train mode may add outputs, as auxiliary classifiers do, which renames a single one.
        if len(before) > 1:
            named = dict(zip(training.output_names, found, strict=True))
            found = [named[name] for name in evaluation.output_names if name in named]
        found = found[: len(before)]
        if [x.shape for x in before] != [x.shape for x in found]:
            return False
        return any(dynamic.outputs_match(expected, found) for expected in (before, after))

    def _trace(self, free: FreeAxes) -> Trace:
        probe, recorder = self.probe, Recorder(self._reversed)
        try:
            with probe.restoring_attributes():
                program = export_program(
                    probe.model, probe.signature, self.feed, free, [*self._patches, recorder]
                )
        except RuntimeError as error:
            if not patches.writes_into_split(error) or _separate_views in self._patches:
                raise
            self._patches.append(_separate_views)
            return self._trace(free)
        self._conditions, self._traced_axes = recorder.conditions(), free
        return trace_of(program, probe.aliases, probe.state)

    def _mode(self, trace: Trace) -> Mode:
        template, outputs = take_tensors(self.probe.result(self.feed), "output")
        map_leaves(_check_output, template)
        if not outputs:
            raise InputError("The model returns no tensor. Return its result from forward.")
        return Mode(trace, template, tuple(outputs))

    def _examine(self, trace: Trace, size: dynamic.FreeSize) -> SizeFinding:
        captured = partial(self.probe.trace_outputs, trace)
        return find_limit(size, self._conditions, self.feed, self.probe.outputs, captured)

    def _matches_example(self, trace: Trace) -> bool:
        expected = self.probe.outputs(self.feed)
        return dynamic.outputs_match(expected, self.probe.trace_outputs(trace, self.feed))

    def _findings(self, trace: Trace) -> Findings:
        return {
            size: self._examine(trace, size)
            for size in dynamic.free_sizes(trace, self.feed, self.batch_axes)
            if size.is_batch or dynamic.accepts_another(size, self.feed, self.probe.outputs)
        }

    def _batch_problem(self, trace: Trace, findings: Findings) -> tuple[str, int | None] | None:
        """A refusal with room for its line, and the batch size at which the graph is wrong."""
        if not self._matches_example(trace):
            return (
                "The captured graph does not compute what the model does. Compute with "
                "torch operators alone, and not through NumPy or Python numbers."
            ), None
        batch = next((size for size in findings if size.is_batch), None)
        if batch is None or set(batch.axes) != set(self.batch_axes.items()):
            return (
                "The model fixes its batch size when captured{where}. Use x.shape[0] or -1 for "
                "it, and do not loop over the rows in Python."
            ), TRACED_ROWS + 1
        if (rows := findings[batch].wrong_at) is not None:
            return (
                f"The model computes something else for a batch of {rows} than for one of "
                f"{batch.example}{{where}}. Remove the branch on the batch size from forward."
            ), rows
        return None

    def _with_branches_kept(self, trace: Trace, findings: Findings) -> tuple[Trace, Findings]:
        """The trace of the branch for long inputs if it serves short ones too, else this one."""
        self._reversed = {
            cause.formula
            for size, found in findings.items()
            if not size.is_batch and found.limit.highest is not None
            for cause in found.causes
            if cause.branch is not None
        }
        if self._reversed:
            with contextlib.suppress(Exception):  # That branch does not take the example.
                other = self._trace(self._traced_axes)
                if _can_stand_in(other, trace, self.probe.state) and self._matches_example(other):
                    found = self._findings(other)
                    if found.keys() == findings.keys() and not any(
                        each.is_limited for each in found.values()
                    ):
                        return other, found
        self._reversed = set()
        return trace, findings

    def _settle_axes(self, findings: Findings) -> None:
        # A condition on several sizes was tried for one at a time, so only the batch may vary.
        tangled = {
            axis
            for size, found in findings.items()
            for cause in found.causes
            if not cause.axes <= {*size.axes}
            if any(cause.axes & {*other.axes} for other in findings.keys() - {size})
            for axis in cause.axes
        }
        free: list[Axis] = []
        for size, found in findings.items():
            for name, axis in size.axes if self._ranges and not size.is_batch else ():
                found.limit = found.limit.within(*self._ranges[name][axis], size.example)
            line = next((f" (`{cause.branch}`)" for cause in found.causes if cause.branch), "")
            is_single = found.limit.lowest == found.limit.highest
            if not size.is_batch and (is_single or tangled & {*size.axes}):
                axes = name_axes(size.axes)
                why = "the program was saved so" if self._ranges else "the model branches on it"
                self.notes.append(f"The size of {axes} is fixed, as {why}{line}.")
                continue
            free += size.axes
            self.telling_sizes += [(size.axes, n) for n in found.telling if not size.is_batch]
            if found.is_limited:
                self.limits.append(found.limit)
                self.notes.append(f"As the model depends on the size{line}, {found.limit}.")
        self.free = {name: sorted(a for owner, a in free if owner == name) for name in self.feed}


def _can_stand_in(other: Trace, trace: Trace, state: Mapping[str, torch.Tensor]) -> bool:
    """Whether it uses each parameter as often, and has nothing that the example leaves empty."""

    def uses(of: Trace) -> dict[str, int]:
        nodes = of.state_nodes.items()
        return {n: len(node.users) for node, n in nodes if isinstance(state[n], torch.nn.Parameter)}

    tensors = (node for node in other.module.graph.nodes if tensor_of(node) is not None)
    return uses(other) == uses(trace) and not any(0 in example_shape(node) for node in tensors)


def _separate_views(_: Feed) -> patches.SeparateViews:
    return patches.SeparateViews()


def _check_output(path: str, leaf: Any) -> None:
    if not isinstance(leaf, Slot | int | float | str | None):
        raise InputError(
            f"The model returns a {type(leaf).__name__} (at '{path}'). Return tensors, "
            "or tuples, lists, dicts or dataclasses of them."
        )
