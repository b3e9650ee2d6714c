"""The fit without gradient steps: gives its stages their rows, and saves them now and then."""

import itertools
import math
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from quantize_tool.capture.nodes import example_shape
from quantize_tool.capture.site import Call
from quantize_tool.fitting.augmenting import is_image, mirrored
from quantize_tool.fitting.bit_fit import BitFit
from quantize_tool.fitting.calibration import PATCHES_PER_COLUMN, Calibration, sites_to_calibrate
from quantize_tool.fitting.curvature import Curvature, GradientPass, batch_size_for
from quantize_tool.fitting.error_weights import ErrorWeights
from quantize_tool.fitting.synthesis import SyntheticRows
from quantize_tool.graph.architecture import work_per_row
from quantize_tool.graph.feeding import Feeder, first_rows
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan, coded_sites
from quantize_tool.graph.walk import float_rows
from quantize_tool.run import distributed
from quantize_tool.run.run import Run, Stage
from quantize_tool.schemes.presets import FLOAT, weight_quantizer
from quantize_tool.support.batches import FeedBatch, Rows
from quantize_tool.support.options import Option
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.task import Task

SAVE_SECONDS = 60
_QUICK_ROWS = 256
_STAGE = "Weighing layers"
#: Multiply-adds of forward passes on which to take gradients, and the bounds on their rows: for
#: whole matrices, and for diagonals. They are counts and not times, so that runs are repeatable.
_FULL_PASS, _ROUGH_PASS = (4e12, 256, 8192), (1e11, 64, 512)
#: Enough for the ranges of quantized inputs.
_RANGE_ROWS = 512
_FEW_ROWS = 32


@dataclass
class Calibrator:
    #: The rows to fit on, for the float model.
    feeder: Feeder
    task: Task
    seed: int
    #: That of the products in the pass for gradients.
    dtype: torch.dtype = torch.float32
    _bit_fit: BitFit | None = field(default=None, init=False)

    def calibrate(self, model: QuantizedModel, rows: int, name: str, run: Run) -> None:
        """Fit on at most `rows` rows, going on from the entry `name` if the store has it."""
        feeder, last_save, done = self.feeder, time.monotonic(), 0
        if saved := run.store.load(name):
            model.load_state_dict(saved[0])
            done = saved[1]["done"]
        elif coded_sites(model.quantization.plan):
            self.bit_fit(model.quantization.plan, run).apply(model.eval())

        def save_now_and_then(done: int) -> None:
            nonlocal last_save
            if time.monotonic() - last_save >= SAVE_SECONDS:
                run.store.save(name, model.state_dict(), {"done": done})
                last_save = time.monotonic()

        with own_randomness(self.seed):
            mirrors = self._may_mirror and _lacks_patches(model, min(rows, feeder.row_count))
            if calibration := self._calibration(model, rows, mirrors, run, thorough=True):
                calibration.fit(done, save_now_and_then)
        model.quantization.calibrated.fill_(True)
        distributed.broadcast(model.state_dict().values())

    def calibrate_quickly(self, model: QuantizedModel, run: Run) -> None:
        """A rough and silent fit, to compare plans by."""
        if coded_sites(model.quantization.plan):
            self.bit_fit(model.quantization.plan, run).apply(model.eval())
        with own_randomness(self.seed):
            silent = Run(deadline=run.deadline)
            if calibration := self._calibration(model, _QUICK_ROWS, False, silent, thorough=False):
                calibration.fit()

    def _calibration(
        self, model: QuantizedModel, rows: int, mirrors: bool, run: Run, thorough: bool
    ) -> Calibration | None:
        """None if the fit for bits has left nothing to do."""
        weights = {}
        if sites_to_calibrate(model) or not coded_sites(model.quantization.plan):
            run.listener.progress("Calibrating", 0)
            weights = self._rough_pass[1]
        elif model.quantization.quantized_inputs:
            rows = min(rows, _RANGE_ROWS)
        else:
            return None
        batches = partial(self._batches, self.feeder, rows, mirrors)
        return Calibration(model.eval(), self.feeder.model, batches, weights, run, thorough)

    def bit_fit(self, plan: Plan, run: Run) -> BitFit:
        """The fit of the plan's coded layers. Later plans must have the same ones."""
        if self._bit_fit is None:
            self._bit_fit = BitFit(self.feeder.model, self.curvature(coded_sites(plan), run))
        return self._bit_fit

    def halve_again(self, model: QuantizedModel) -> None:
        """Bring back to 16 bits the values that a fit for bits left so, and tuning has moved."""
        if self._bit_fit is not None:
            self._bit_fit.halve(model)

    def curvature(self, names: Collection[str], run: Run) -> Curvature:
        """That of these sites, with whole input matrices. It is saved, and measured only once."""
        run.listener.progress(_STAGE, 0)
        if saved := run.store.load("curvature"):
            return Curvature.from_entry(saved, self.feeder.device)
        stage, rows = run.for_stage(Stage.WEIGHING_LAYERS), self._affordable(*_FULL_PASS)
        mirrors = self._may_mirror and rows >= 1.5 * self.feeder.row_count
        rows = min(rows, self.feeder.row_count * (1 + mirrors))

        def shown(batches: Iterable[FeedBatch]) -> Iterator[FeedBatch]:
            done = 0
            for batch in first_rows(batches, rows, stage):
                yield batch
                done += len(batch)
                run.listener.progress(_STAGE, min(done / rows, 0.99), rows=len(batch))

        with own_randomness(self.seed):
            gradients = GradientPass(self.feeder.model, self.task, names, names, rows, self.dtype)
            found = gradients.measure(shown(self._batches(self._small_feeder, rows, mirrors)))
        if stage.is_late and found.rows < rows:
            run.listener.note(
                f"The layers were weighed on {found.rows:,} of {rows:,} rows. A longer "
                f"{Option('time_limit')} gives a better model."
            )
        elif self.feeder.row_count < _FEW_ROWS:
            run.listener.note(
                "The rows are too few for a good fit. Give a few hundred varied ones."
            )
        run.store.save("curvature", *found.as_entry())
        run.listener.progress(_STAGE, 1)
        return found

    def rounding_errors(self, plan: Plan) -> dict[str, float]:
        """What each layer would add to the task's distance: coded, or else plainly rounded."""
        errors = {}
        for name, rows in float_rows(
            self.feeder.model, (n for n in plan if plan[n].scheme != FLOAT)
        ):
            if self._bit_fit and name in self._bit_fit.layers:
                errors[name] = self._bit_fit.estimate(name, plan[name])[1]
                continue
            quantizer = weight_quantizer(plan[name].scheme, len(rows)).to(rows.device).eval()
            quantizer.fit(rows)
            with torch.no_grad():
                errors[name] = self._rough_pass[0].layers[name].cost_of(quantizer(rows) - rows)
        return errors

    @cached_property
    def _rough_pass(self) -> tuple[Curvature, dict[str, ErrorWeights]]:
        """From few rows: all layers' diagonals, and by node the patterns of error that matter."""
        reference, rows = self.feeder.model, self._affordable(*_ROUGH_PASS)
        weights: dict[str, ErrorWeights] = {}

        def observe(call: Call, gradient: Tensor) -> None:
            axis = 1 if "conv" in call.role.kind else -1
            if gradient.ndim > 1:
                own = weights.setdefault(call.node.name, ErrorWeights(with_channels=axis == -1))
                own.add(gradient.movedim(axis, -1))

        with own_randomness(self.seed):
            sites = reference.quantization.sites
            gradients = GradientPass(reference, self.task, sites, (), rows, self.dtype)
            gradients.observer = (
                observe if reference.quantization.interface.is_batch_first else None
            )
            return gradients.measure(self._small_feeder.draw(rows, self.seed)), weights

    def _affordable(self, budget: float, fewest: int, most: int) -> int:
        return int(min(max(budget / work_per_row(self.feeder.model), fewest), most))

    @cached_property
    def _small_feeder(self) -> Feeder:
        reference = self.feeder.model
        size = min(self.feeder.batch_size, batch_size_for(reference))
        return Feeder(reference, self.feeder.data, size)

    @cached_property
    def _may_mirror(self) -> bool:
        with own_randomness(self.seed):
            has_images = any(map(is_image, self.feeder.first.feed.values()))
        return has_images and not isinstance(self.feeder.data, SyntheticRows)

    def _batches(self, feeder: Feeder, rows: int, mirrors: bool) -> Iterator[FeedBatch]:
        batches = feeder.draw(rows, self.seed)
        if isinstance(feeder.data, Rows) and distributed.world_size() == 1:
            # An epoch groups texts by length, which saves the work on padding.
            chosen = feeder.subset(rows, self.seed)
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
