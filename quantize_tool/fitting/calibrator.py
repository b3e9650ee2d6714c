"""The gradient-free fit: gives `Calibration` its rows, and saves it now and then."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quantize_tool.fitting.augmenting import is_image, mirrored
from quantize_tool.fitting.calibration import (
    MOST_GRADIENT_ROWS,
    Calibration,
    error_weights,
    lacks_patches,
)
from quantize_tool.fitting.error_weights import ErrorWeights
from quantize_tool.fitting.synthesis import SyntheticRows
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.run import distributed
from quantize_tool.run.run import Run
from quantize_tool.support.batches import FeedBatch, Rows, SubsetRows
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.losses import TEMPERATURE
from quantize_tool.tasks.task import Outputs, Task

SAVE_SECONDS = 60
_QUICK_ROWS = 256
#: Gradients are taken at every layer, so these batches are small.
_PROBE_BATCH = 16


@dataclass
class Calibrator:
    #: The rows to fit on, for the float model.
    feeder: Feeder
    task: Task
    seed: int

    def calibrate(self, model: QuantizedModel, rows: int, name: str, run: Run) -> None:
        """Fit on at most `rows` rows, going on from the entry `name` if the store has it."""
        feeder, last_save, done = self.feeder, time.monotonic(), 0
        if saved := run.store.load(name):
            model.load_state_dict(saved[0])
            done = saved[1]["done"]

        def save_now_and_then(done: int) -> None:
            nonlocal last_save
            if time.monotonic() - last_save >= SAVE_SECONDS:
                run.store.save(name, model.state_dict(), {"done": done})
                last_save = time.monotonic()

        run.listener.progress("Calibrating", 0)
        with own_randomness(self.seed):
            mirrors = (
                any(map(is_image, feeder.first.feed.values()))
                and not isinstance(feeder.data, SyntheticRows)
                and lacks_patches(model, min(rows, feeder.row_count))
            )
            Calibration(
                model.eval(),
                feeder.model,
                lambda: self._batches(rows, mirrors),
                self.error_weights,
                run,
            ).fit(done, save_now_and_then)
        model.quantization.calibrated.fill_(True)
        distributed.broadcast(model.state_dict().values())

    def calibrate_quickly(self, model: QuantizedModel, run: Run) -> None:
        """A rough and silent fit, to compare plans by."""
        with own_randomness(self.seed):
            Calibration(
                model.eval(),
                self.feeder.model,
                lambda: self._batches(_QUICK_ROWS, mirrors=False),
                self.error_weights,
                Run(deadline=run.deadline),
                thorough=False,
            ).fit()

    def output_error(self, student: Outputs, teacher: Outputs, batch: FeedBatch) -> Tensor:
        return self.task.distillation_loss(student, teacher, batch, TEMPERATURE)

    def probe_batches(self) -> Iterator[FeedBatch]:
        feeder = self.feeder
        small = Feeder(feeder.model, feeder.data, min(feeder.batch_size, _PROBE_BATCH))
        return small.draw(MOST_GRADIENT_ROWS, self.seed)

    @cached_property
    def error_weights(self) -> dict[str, ErrorWeights]:
        with own_randomness(self.seed):
            return error_weights(self.feeder.model, self.probe_batches(), self.output_error)

    def _batches(self, rows: int, mirrors: bool) -> Iterator[FeedBatch]:
        data, batches = self.feeder.data, self.feeder.draw(rows, self.seed)
        if isinstance(data, Rows) and distributed.world_size() == 1:
            # An epoch groups texts by length, which saves the work on padding.
            order = torch.randperm(len(data), generator=torch.Generator().manual_seed(self.seed))
            chosen = self.feeder.with_data(SubsetRows(data, order[:rows].tolist()))
            batches = itertools.islice(chosen.shuffled(self.seed), chosen.batches_per_epoch)
        for batch in batches:
            yield from (batch, mirrored(batch)) if mirrors else (batch,)
