"""The fit without gradient steps: gives its stages their rows, and saves them now and then."""

import math
import time
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from quantize_tool.capture.nodes import example_shape
from quantize_tool.fitting.bit_fit import BitFit
from quantize_tool.fitting.calibration import PATCHES_PER_COLUMN, Calibration, sites_to_calibrate
from quantize_tool.fitting.weighing import Weighing, fitting_batches, may_mirror
from quantize_tool.graph.architecture import work_per_row
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan, coded_sites
from quantize_tool.graph.walk import float_rows
from quantize_tool.run import distributed
from quantize_tool.run.run import Run
from quantize_tool.schemes.presets import FLOAT, weight_quantizer
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.task import Task

SAVE_SECONDS = 60
_QUICK_ROWS = 256
#: Multiply-adds of forward passes on images, beyond which the curvature leaves them little to add.
_IMAGE_WORK = 9e11
#: Enough for the ranges of quantized inputs.
_RANGE_ROWS = 512


@dataclass
class Calibrator:
    #: The rows to fit on, for the float model.
    feeder: Feeder
    task: Task
    seed: int
    prefers_bf16: bool = False
    _bit_fit: BitFit | None = field(default=None, init=False)

    @cached_property
    def weighing(self) -> Weighing:
        return Weighing(self.feeder, self.task, self.seed, self.prefers_bf16)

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
            mirrors = False
            if may_mirror(feeder):
                enough = max(int(_IMAGE_WORK / work_per_row(model)), _QUICK_ROWS)
                rows = min(rows, feeder.row_count, enough)
                mirrors = 2 * rows <= enough and _lacks_patches(model, rows)
            if calibration := self._calibration(model, rows, mirrors, run):
                calibration.fit(done, save_now_and_then)
        model.quantization.calibrated.fill_(True)
        distributed.broadcast(model.state_dict().values())

    def calibrate_quickly(self, model: QuantizedModel, run: Run) -> None:
        """A rough and silent fit, to compare plans by."""
        if coded_sites(model.quantization.plan):
            self.bit_fit(model.quantization.plan, run).apply(model.eval())
        with own_randomness(self.seed):
            if calibration := self._calibration(
                model, _QUICK_ROWS, False, Run(deadline=run.deadline)
            ):
                replace(calibration, thorough=False).fit()

    def _calibration(
        self, model: QuantizedModel, rows: int, mirrors: bool, run: Run
    ) -> Calibration | None:
        """None if the fit for bits has left only ranges, which it then fits at once."""
        plan, weights, layers = model.quantization.plan, {}, {}
        if sites_to_calibrate(model) or not coded_sites(plan):
            layers, weights = self.weighing.curvature(plan, run).layers, self.weighing.error_weights
        elif any(c.activations != FLOAT and not c.has_integer_inputs for c in plan.values()):
            rows = min(rows, _RANGE_ROWS)
        else:
            self.weighing.fit_ranges(model.eval(), run)
            return None
        batches = partial(fitting_batches, self.feeder, rows, mirrors, self.seed)
        return Calibration(model.eval(), self.feeder.model, batches, weights, layers, run)

    def bit_fit(self, plan: Plan, run: Run) -> BitFit:
        """The fit of the plan's coded layers. Later plans must have the same ones."""
        if self._bit_fit is None:
            self._bit_fit = BitFit(
                self.feeder.model, self.weighing.curvature(plan, run), coded_sites(plan)
            )
        return self._bit_fit

    def halve_again(self, model: QuantizedModel, run: Run) -> None:
        """Bring back to 16 bits the values that a fit for bits left so, and tuning has moved."""
        if coded_sites(plan := model.quantization.plan):
            self.bit_fit(plan, run).halve(model)

    @torch.no_grad()
    def rounding_errors(self, plan: Plan) -> dict[str, float]:
        """What each layer would add to the task's distance: coded, or else plainly rounded."""
        errors, names = {}, [name for name in plan if plan[name].scheme != FLOAT]
        curvature = self.weighing.latest or self.weighing.diagonals(names)
        for name, rows in float_rows(self.feeder.model, names):
            if self._bit_fit and name in self._bit_fit.layers:
                errors[name] = self._bit_fit.estimate(name, plan[name])[1]
            else:
                quantizer = weight_quantizer(plan[name].scheme, len(rows)).to(rows.device).eval()
                quantizer.fit(rows)
                errors[name] = curvature.layers[name].cost_of(quantizer(rows) - rows)
        return errors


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
