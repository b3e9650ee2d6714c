"""A whole fine-tuning run: get data, calibrate, train, keep the best."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from quantize_tool.fitting.calibrator import Calibrator
from quantize_tool.fitting.own_text import can_write_own_text, own_text
from quantize_tool.fitting.synthesis import SyntheticRows, synthesise
from quantize_tool.graph.architecture import batch_size_for_outputs
from quantize_tool.graph.feeding import Feeder, hold_out
from quantize_tool.graph.kept_ranges import keep_ranges
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.running import Runner, structured
from quantize_tool.lowering.ranges import RANGE_ROWS, measure_ranges
from quantize_tool.lowering.settling import settle_sums, unsettle_sums
from quantize_tool.run import distributed
from quantize_tool.run.run import Run, Stage
from quantize_tool.support.batches import Batch, Data, FeedBatch, Rows
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.guessing import Hints, choose_task, stated_task
from quantize_tool.tasks.scoring import Score, score
from quantize_tool.tasks.task import Outputs, Task
from quantize_tool.training import evidence
from quantize_tool.training.defaults import (
    FEW_ROWS,
    Schedule,
    bf16_pays,
    choose_schedule,
    learns_from_labels,
)
from quantize_tool.training.loop import History, Trainer
from quantize_tool.training.objective import Objective
from quantize_tool.training.settings import Settings
from quantize_tool.training.teacher import Teacher

_CHECKED_ROWS = 256
_EVIDENCE_ROWS = 512
_RANGE_BATCH = 16


@dataclass
class Tuner:
    """The data and the teacher, ready to tune any conversion of one model."""

    teacher: Teacher
    data: Data
    held_out: Data | None
    task: Task
    settings: Settings
    distils: bool = True
    run: Run = field(default_factory=Run)
    #: True if `held_out` comes from the training rows, which the float model has probably seen.
    is_seen: bool = False

    @classmethod
    def prepare(
        cls,
        model: QuantizedModel,
        float_model: nn.Module | None,
        data: Data | None,
        validation: Data | None,
        settings: Settings,
        run: Run,
        task: Task | str | None = None,
    ) -> "Tuner":
        """A tuner. `task` may be a name, or None to guess it from the data and the float model."""
        with own_randomness(settings.seed):
            if data is None:
                specs = model.quantization.interface.inputs
                sample = _feeder(model, [], settings).sample(
                    Batch(kwargs={s.name: s.sample() for s in specs})
                )
            else:
                sample = _feeder(model, data, settings).first
            teacher = Teacher.of(model, float_model, sample)
            if not isinstance(task, Task):
                if validation is not None and sample.labels is None:
                    sample = _feeder(model, validation, settings).first
                hints = Hints(
                    chosen=task,
                    stated=stated_task(float_model),
                    has_own_labels=bool(settings.loss or settings.metric),
                )
                task = choose_task(
                    teacher.reference,
                    sample,
                    hints,
                    lambda feed: teacher(FeedBatch(feed, None)).outputs,
                )
                if settings.loss is not None and hints.chosen is None:
                    # Labels for the user's own loss may mean anything.
                    task = replace(task, reads_labels=False)
            if data is None:
                teacher.reference.quantization.metadata = model.quantization.metadata
                data = _synthetic_rows(teacher.reference, float_model, task, run)
                # Made-up text is no label for itself.
                task = replace(task, reads_labels=task.reads_labels and validation is not None)
            first = _feeder(model, data, settings).first
            distils = float_model is not None or not learns_from_labels(task, settings, first)
        is_seen = validation is None
        if validation is None and settings.epochs != 0:
            data, validation = hold_out(data, settings.seed)
        return cls(teacher, data, validation, task, settings, distils, run, is_seen)

    def feeder(self, model: QuantizedModel) -> Feeder:
        return _feeder(model, self.data, self.settings)

    def score(self, model: QuantizedModel, data: Data) -> Score:
        runner, user_metric = Runner(model.eval()), self.settings.metric

        def metric(outputs: Outputs, labels: Tensor) -> float:
            return float(user_metric(structured(model, outputs), labels)) if user_metric else 0

        with own_randomness(self.settings.seed):
            return score(
                self.task,
                _feeder(model, data, self.settings),
                lambda sample: runner(sample.feed).outputs,
                lambda sample: self.teacher(sample).outputs,
                metric if user_metric else None,
            )

    @cached_property
    def calibrator(self) -> Calibrator:
        feeder = self.feeder(self.teacher.reference)
        is_fast = self.settings.precision != "fp32" and bf16_pays(
            self.teacher.reference, feeder.device
        )
        return Calibrator(feeder, self.task, self.settings.seed, is_fast)

    def tune(self, model: QuantizedModel, name: str = "tuning", run: Run | None = None) -> History:
        """Leave the model in eval mode, in the best state that the run reached.

        `name` is that of its entry in the store. `run` may give it an earlier deadline.
        """
        settings, run = self.settings, run or self.run
        unsettle_sums(model)
        feeder, saved = self.feeder(model.eval()), run.store.load(name)
        with own_randomness(settings.seed), torch.enable_grad():
            schedule = choose_schedule(
                model, feeder, self.task, settings, self.distils, self.teacher.has_features
            )
            if saved is None and not model.quantization.calibrated:
                # Where a training on many rows follows, more of them here would change nothing.
                rows = FEW_ROWS if schedule.steps else sys.maxsize
                is_long = feeder.row_count >= FEW_ROWS
                stage = Stage.FIT_BEFORE_LONG_TUNING if is_long else Stage.FIT_BEFORE_SHORT_TUNING
                fit = run.for_stage(stage) if schedule.steps else run
                self.calibrator.calibrate(model, rows, f"{name}-calibration", fit)
            judge = weigh = None
            if schedule.steps:
                judge = self._judge(model, schedule.objective)
                schedule, weigh = self._by_evidence(model, schedule)
            trainer = Trainer(
                model, self.teacher, feeder, schedule, settings, run, name, judge, weigh
            )
            history = trainer.train(saved)
        if history.kept_step:
            self.calibrator.halve_again(model.eval(), run)
        settle_sums(model.eval())
        record_output_ranges(model, self.data, settings.seed)
        return history

    def _judge(
        self, model: QuantizedModel, objective: Objective
    ) -> Callable[[], tuple[float, float]]:
        """The call that scores the model: on held-out rows, or else on training rows."""
        rows = self.held_out
        if rows is None:
            with own_randomness(self.settings.seed):
                drawn = self.feeder(model).draw(_CHECKED_ROWS, self.settings.seed)
                rows = [Batch((), batch.feed, batch.labels, batch.origins) for batch in drawn]

        def judge() -> tuple[float, float]:
            found = self.score(model, rows)
            merit, noise = found.merit
            if merit != -found.distillation_loss:
                return merit, noise if self.is_seen else 0
            with own_randomness(self.settings.seed):
                batches = _feeder(model, rows, self.settings)
                # Where labels are learnt from, nearness to the float model is not the whole aim.
                if objective.label_weight and batches.first.labels is not None:
                    return -self._mean_loss(model, objective, batches), 0
            return merit, 0

        return judge

    def _mean_loss(
        self, model: QuantizedModel, objective: Objective, batches: Iterable[FeedBatch]
    ) -> float:
        runner = Runner(model.eval())

        def loss(batch: FeedBatch) -> Tensor:
            taught = self.teacher(batch) if objective.teacher_weight else None
            return objective(model, batch, runner(batch.feed), taught)

        return evidence.mean_loss(loss, batches)

    def _by_evidence(
        self, model: QuantizedModel, schedule: Schedule
    ) -> tuple[Schedule, Callable[[], float] | None]:
        """The schedule with any mirroring, and the call that weighs the teacher."""
        objective = schedule.objective
        has_many = self.feeder(model).row_count >= FEW_ROWS
        if (
            self.held_out is None
            or not has_many
            or not objective.label_weight
            or objective.user_loss
        ):
            return schedule, None
        with own_randomness(self.settings.seed):
            held_out = _feeder(model, self.held_out, self.settings)
            batches = list(held_out.draw(_EVIDENCE_ROWS, self.settings.seed))
        if batches[0].labels is None:
            return schedule, None

        def taught(batch: FeedBatch) -> Tensor:
            return self.task.label_loss(self.teacher(batch).outputs, batch)

        teacher_loss = evidence.mean_loss(taught, batches)
        if self.task.has_class_logits and evidence.mirrors_help(taught, teacher_loss, batches):
            schedule = replace(schedule, mirrors=True)
        # A transformer's teacher also guards what pretraining taught, which no label shows.
        if not objective.teacher_weight or objective.features:
            return schedule, None
        return schedule, lambda: evidence.teacher_share(
            self._mean_loss(model, Objective(self.task, 1, 0), batches), teacher_loss
        )


def record_output_ranges(model: QuantizedModel, data: Data, seed: int) -> None:
    """Measure and keep the ranges now, since a later export for another target has no rows."""
    with own_randomness(seed):
        batches = Feeder(model, data, _RANGE_BATCH).draw(RANGE_ROWS, seed)
        keep_ranges(model, measure_ranges(model, (b.feed for b in batches)))


def _feeder(model: QuantizedModel, data: Data, settings: Settings) -> Feeder:
    return Feeder(model, data, settings.batch_size or max(4, batch_size_for_outputs(model)))


def _synthetic_rows(
    reference: QuantizedModel, float_model: nn.Module | None, task: Task, run: Run
) -> Rows:
    interface, stage = reference.quantization.interface, run.for_stage(Stage.SYNTHESIS)
    if saved := run.store.load("synthetic"):
        feed = saved[0]
    else:
        if task.predicts_tokens and can_write_own_text(float_model, interface):
            feed = own_text(float_model, interface, stage)
        else:
            with torch.enable_grad():
                feed = synthesise(reference, task, stage)
        feed = distributed.from_first(feed)
        run.store.save("synthetic", feed, {})
    return SyntheticRows(feed, interface)
