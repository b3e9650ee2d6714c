"""Choose the rows on which gradients are taken, and keep what they showed."""

import itertools
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quantize_tool.capture.site import Call
from quantize_tool.fitting.augmenting import is_image, is_text, mirrored, with_swapped_tokens
from quantize_tool.fitting.curvature import Curvature, GradientPass, batch_size_for
from quantize_tool.fitting.error_weights import ErrorWeights
from quantize_tool.fitting.input_ranges import fit_ranges
from quantize_tool.fitting.synthesis import SyntheticRows
from quantize_tool.graph.architecture import RowBudget
from quantize_tool.graph.feeding import Feeder, first_rows
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan, coded_sites
from quantize_tool.graph.running import Runner
from quantize_tool.run import distributed
from quantize_tool.run.run import Run, Stage
from quantize_tool.schemes.presets import FLOAT, INT8
from quantize_tool.support.batches import FeedBatch, Rows
from quantize_tool.support.options import Option
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.task import Task

_STAGE = "Weighing layers"
_TOO_FEW_ROWS = 32
#: Thousands of texts gain nothing from further passes with swapped tokens.
_MOST_ROWS_TO_SWAP, _SWAPPED_PASSES = 1024, 2
#: The task's distance up to which a model in bf16 stands for itself.
_BF16_DISTANCE = 0.05


_FOR_BITS, _BEFORE_CALIBRATION = RowBudget(4e12, 256, 8192), RowBudget(1.8e12, 128, 2048)
_FOR_PATTERNS, _FOR_THE_REPORT = RowBudget(1e11, 64, 512), RowBudget(3e10, 4, 64)
_FOR_ROUNDINGS, _FOR_RANGES = RowBudget(8e10, 24, 256), RowBudget(2e11, 48, 512)
#: Choosing activations takes as long as this many forward passes.
_PASSES_FOR_ROUNDINGS = 10


@dataclass
class Weighing:
    #: The rows to fit on, for the float model.
    feeder: Feeder
    task: Task
    seed: int
    #: Whether bf16 would be faster.
    prefers_bf16: bool
    #: What `curvature` has measured.
    latest: Curvature | None = None

    def curvature(self, plan: Plan, run: Run) -> Curvature:
        """That of the plan's layers. It is measured once and saved, and serves later plans too."""
        if self.latest is None:
            run.listener.progress(_STAGE, 0)
            if saved := run.store.load("curvature"):
                self.latest = Curvature.from_entry(saved, self.feeder.device)
            else:
                # A time limit gives each process other rows, and all must come to one plan.
                entry = distributed.from_first(self._measure(plan, run).as_entry())
                run.store.save("curvature", *entry)
                self.latest = Curvature.from_entry(entry, self.feeder.device)
            run.listener.progress(_STAGE, 1)
        return self.latest

    def _measure(self, plan: Plan, run: Run) -> Curvature:
        names = [name for name, config in plan.items() if config.scheme != FLOAT]
        if not (in_full := [name for name in names if plan[name].scheme != INT8]):
            return self.diagonals(names)
        is_coded, available = bool(coded_sites(plan)), self.feeder.row_count
        stage = run.for_stage(
            Stage.WEIGHING_LAYERS if is_coded else Stage.WEIGHING_BEFORE_CALIBRATION
        )
        rows = self._affordable(_FOR_BITS if is_coded else _BEFORE_CALIBRATION)
        has_room = rows >= 1.5 * available
        mirrors = has_room and may_mirror(self.feeder)
        swaps = _SWAPPED_PASSES * (is_coded and has_room and not mirrors and self._may_swap())
        rows = min(rows, available * (1 + mirrors + swaps))

        def shown(batches: Iterable[FeedBatch]) -> Iterator[FeedBatch]:
            done = 0
            for batch in first_rows(batches, rows, stage):
                yield batch
                done += len(batch)
                run.listener.progress(_STAGE, min(done / rows, 0.99), rows=len(batch))

        with own_randomness(self.seed):
            gradients = GradientPass(
                self.feeder.model, self.task, names, in_full, rows, self._dtype
            )
            batches = fitting_batches(self._small, rows, mirrors, self.seed)
            if swaps:
                given = list(batches)
                batches = itertools.chain(given, *map(with_swapped_tokens, [given] * swaps))
            found = gradients.measure(shown(batches))
        if stage.is_late and found.rows < rows:
            run.listener.note(
                f"The layers were weighed on {found.rows:,} of {rows:,} rows. A longer "
                f"{Option('time_limit')} gives a better model."
            )
        elif is_coded and available < _TOO_FEW_ROWS:
            run.listener.note(
                "The rows are too few for a good fit. Give a few hundred varied ones."
            )
        return found

    def _may_swap(self) -> bool:
        """Not for a decoder: it is unsure at most tokens, so its real rows show enough."""
        with own_randomness(0):
            has_texts = is_text(self.feeder.first)
        is_given = not isinstance(self.feeder.data, SyntheticRows)
        are_few = self.feeder.row_count <= _MOST_ROWS_TO_SWAP
        return has_texts and is_given and are_few and not self.task.predicts_tokens

    def diagonals(self, names: Collection[str]) -> Curvature:
        """A rough curvature of these sites, without their matrices."""
        rows = self._affordable(_FOR_THE_REPORT)
        with own_randomness(self.seed):
            gradients = GradientPass(self.feeder.model, self.task, names, (), rows, self._dtype)
            return gradients.measure(self._small.draw(rows, self.seed))

    def rows_for_roundings(self, run: Run) -> list[FeedBatch]:
        """The batches on which activations are chosen: as many as the run has time for."""
        found, runner = [], Runner(self.feeder.model)
        spare = (run.deadline - time.monotonic()) * (1 - 1 / _PASSES_FOR_ROUNDINGS)
        with own_randomness(self.seed), torch.no_grad():
            batches = self._small.draw(rows := self._affordable(_FOR_ROUNDINGS), self.seed)
            for batch in first_rows(
                batches, rows, run.sparing(spare) if run.has_time_limit else None
            ):
                found.append(batch)
                if run.has_time_limit:
                    runner(batch.feed)
        return found

    def fit_ranges(self, model: QuantizedModel, run: Run) -> None:
        rows = min(self._affordable(_FOR_RANGES), self.feeder.row_count)
        with own_randomness(self.seed):
            fit_ranges(model, first_rows(self._small.draw(rows, self.seed), rows, run), rows)

    @cached_property
    def error_weights(self) -> dict[str, ErrorWeights]:
        """By node, the patterns of error that matter, from the gradients of a few rows."""
        reference, rows = self.feeder.model, self._affordable(_FOR_PATTERNS)
        found: dict[str, ErrorWeights] = {}

        def observe(call: Call, gradient: Tensor) -> None:
            axis = 1 if "conv" in call.role.kind else -1
            if gradient.ndim > 1 and call.role.kind != "embedding":
                own = found.setdefault(call.node.name, ErrorWeights(with_channels=axis == -1))
                own.add(gradient.movedim(axis, -1))

        if reference.quantization.interface.is_batch_first:
            with own_randomness(self.seed):
                sites = reference.quantization.sites
                gradients = GradientPass(reference, self.task, sites, (), rows, self._dtype)
                gradients.observer = observe
                gradients.measure(self._small.draw(rows, self.seed))
        return found

    @cached_property
    def _dtype(self) -> torch.dtype:
        """bf16 only if the model runs in it, backwards too, and gives much the same results."""
        if not self.prefers_bf16:
            return torch.float32
        reference = self.feeder.model
        with own_randomness(self.seed):
            runner, batch = Runner(reference), next(self._small.draw(1, self.seed))
            try:
                with torch.no_grad():
                    expected = runner(batch.feed).outputs
                    with torch.autocast(self.feeder.device.type, torch.bfloat16):
                        found = runner(batch.feed).outputs
                    distance = float(self.task.distillation_loss(found, expected, batch))
                sites = reference.quantization.sites
                GradientPass(reference, self.task, sites, (), len(batch), torch.bfloat16).measure(
                    [batch]
                )
            except RuntimeError:
                return torch.float32
        return torch.bfloat16 if distance < _BF16_DISTANCE else torch.float32

    def _affordable(self, budget: RowBudget) -> int:
        return budget.rows_of(self.feeder.model)

    @cached_property
    def _small(self) -> Feeder:
        """A feeder of batches whose backward pass fits in memory."""
        reference = self.feeder.model
        size = min(self.feeder.batch_size, batch_size_for(reference))
        return Feeder(reference, self.feeder.data, size)


def may_mirror(feeder: Feeder) -> bool:
    with own_randomness(0):
        has_images = any(map(is_image, feeder.first.feed.values()))
    return has_images and not isinstance(feeder.data, SyntheticRows)


def fitting_batches(feeder: Feeder, rows: int, mirrors: bool, seed: int) -> Iterator[FeedBatch]:
    """About so many rows, the same on each call, and with `mirrors` each batch mirrored too."""
    batches = feeder.draw(rows, seed)
    if isinstance(feeder.data, Rows) and distributed.world_size() == 1:
        # An epoch groups texts by length, which saves the work on padding.
        chosen = feeder.subset(rows, seed)
        batches = itertools.islice(chosen.shuffled(seed), chosen.batches_per_epoch)
    for batch in batches:
        yield from (batch, mirrored(batch)) if mirrors else (batch,)
