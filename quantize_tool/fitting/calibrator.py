"""The gradient-free fit: gives `Calibration` its rows, and saves it now and then."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from quantize_tool.capture.nodes import example_shape
from quantize_tool.fitting.augmenting import is_image, mirrored
from quantize_tool.fitting.calibration import PATCHES_PER_COLUMN, Calibration
from quantize_tool.fitting.error_weights import ErrorWeights, measure_error_weights
from quantize_tool.fitting.float_inputs import is_lookup, sampler_for
from quantize_tool.fitting.synthesis import SyntheticRows
from quantize_tool.graph.architecture import work_per_row
from quantize_tool.graph.feeding import Feeder, first_rows
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.run import distributed
from quantize_tool.run.run import Run
from quantize_tool.support.batches import FeedBatch, Rows
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.losses import TEMPERATURE
from quantize_tool.tasks.task import Outputs, Task

SAVE_SECONDS = 60
_QUICK_ROWS = 256
#: Gradients are taken at every layer, so these batches are small.
_PROBE_BATCH = 16
#: Multiply-adds of forward passes on which to take gradients.
_GRADIENT_BUDGET = 1e11
_MOST_GRADIENT_ROWS = 512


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
                and _lacks_patches(model, min(rows, feeder.row_count))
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
        return small.draw(_MOST_GRADIENT_ROWS, self.seed)

    @cached_property
    def error_weights(self) -> dict[str, ErrorWeights]:
        """What errors matter at each layer, by the name of its node, from the first rows."""
        reference = self.feeder.model
        quantization = reference.quantization
        if not quantization.interface.is_batch_first:
            return {}
        axes = {
            call.node.name: 1 if "conv" in call.role.kind else -1
            for call in quantization.eval_graph.calls
            if is_lookup(call) or sampler_for(call, quantization.sites[call.site])
        }
        rows = min(max(_GRADIENT_BUDGET / work_per_row(reference), 64), _MOST_GRADIENT_ROWS)
        with own_randomness(self.seed):
            batches = first_rows(self.probe_batches(), rows)
            return measure_error_weights(reference, axes, batches, self.output_error)

    def _batches(self, rows: int, mirrors: bool) -> Iterator[FeedBatch]:
        data, batches = self.feeder.data, self.feeder.draw(rows, self.seed)
        if isinstance(data, Rows) and distributed.world_size() == 1:
            # An epoch groups texts by length, which saves the work on padding.
            chosen = self.feeder.subset(rows, self.seed)
            batches = itertools.islice(chosen.shuffled(self.seed), chosen.batches_per_epoch)
        for batch in batches:
            yield from (batch, mirrored(batch)) if mirrors else (batch,)


def _lacks_patches(model: QuantizedModel, rows: int) -> bool:
    """Whether some convolution sees fewer patches in so many images than its fit can use."""
    quantization = model.quantization
    for call in quantization.eval_graph.calls:
        site = quantization.sites[call.site]
        if call.role.kind == "conv" and call.site in quantization.quantized_sites:
            patches = rows * math.prod(example_shape(call.node)[2:])
            if patches < PATCHES_PER_COLUMN / 2 * site.size / site.channels:
                return True
    return False
