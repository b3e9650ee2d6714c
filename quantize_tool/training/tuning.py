"""A whole fine-tuning run: get data, calibrate, train, keep the best."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.fitting.calibration import calibrate, calibration_rows
from quantize_tool.fitting.synthesis import SyntheticRows, synthesise
from quantize_tool.graph.architecture import default_batch_size
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.running import Runner
from quantize_tool.support.batches import Batch, Data, FeedBatch, Rows
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.guessing import Hints, choose_task, stated_task
from quantize_tool.tasks.scoring import Score, score
from quantize_tool.tasks.task import Outputs, Task
from quantize_tool.training import distributed
from quantize_tool.training.defaults import choose_schedule, learns_from_labels
from quantize_tool.training.feeding import Feeder, LoaderRows, hold_out
from quantize_tool.training.loop import History, Trainer
from quantize_tool.training.objective import structured
from quantize_tool.training.settings import Settings
from quantize_tool.training.store import Store
from quantize_tool.training.teacher import Teacher


@dataclass
class Tuner:
    """The data and the teacher, ready to tune any conversion of one model."""

    teacher: Teacher
    data: Data
    held_out: Data | None
    task: Task
    settings: Settings
    distils: bool = True
    listener: Listener = field(default_factory=Listener)
    store: Store = field(default_factory=Store)

    @classmethod
    def prepare(
        cls,
        model: QuantizedModel,
        float_model: nn.Module | None,
        data: Data | None,
        validation: Data | None,
        settings: Settings,
        listener: Listener,
        store: Store,
        task: Task | None = None,
    ) -> "Tuner":
        """Without a `task`, it is guessed from the data and the float model."""
        with own_randomness(settings.seed):
            if data is None:
                specs = model.quantization.capture.inputs
                sample = _feeder(model, [], settings).sample(
                    Batch(kwargs={s.name: s.sample() for s in specs})
                )
            else:
                sample = _feeder(model, data, settings).first
            teacher = Teacher.of(model, float_model, sample)
            if task is None:
                if validation is not None and sample.labels is None:
                    sample = _feeder(model, validation, settings).first
                hints = Hints(
                    stated=stated_task(float_model),
                    has_own_labels=bool(settings.loss or settings.metric),
                )
                task = choose_task(
                    teacher.reference,
                    sample,
                    hints,
                    lambda feed: teacher(FeedBatch(feed, None)).outputs,
                )
            if data is None:
                data = _synthetic_rows(teacher.reference, task, settings, listener, store)
                # Made-up text is no label for itself.
                task = replace(task, reads_labels=task.reads_labels and validation is not None)
            first = _feeder(model, data, settings).first
            distils = float_model is not None or not learns_from_labels(task, settings, first)
        if validation is None and settings.epochs != 0:
            data, validation = hold_out(data, settings.seed)
        return cls(teacher, data, validation, task, settings, distils, listener, store)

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

    def calibrate(
        self, model: QuantizedModel, rows: int, listener: Listener, deadline: float
    ) -> None:
        with own_randomness(self.settings.seed):
            feeds = [sample.feed for sample in self.feeder(model).draw(rows, self.settings.seed)]
            calibrate(model.eval(), self.teacher.reference, feeds, listener, deadline)
        model.quantization.calibrated.fill_(True)
        distributed.broadcast(model.state_dict().values())

    def tune(self, model: QuantizedModel, name: str = "tuning", time_share: float = 1.0) -> History:
        """Leave the model in eval mode, in the best state that the run reached."""
        settings = replace(self.settings, deadline=self.settings.deadline_for(time_share))
        feeder, saved = self.feeder(model.eval()), self.store.load(name)

        def judge() -> tuple[float, float]:
            assert self.held_out is not None
            return self.score(model, self.held_out).merit

        with own_randomness(settings.seed), torch.enable_grad():
            schedule = choose_schedule(
                model, feeder, self.task, settings, self.distils, self.teacher.has_features
            )
            if saved is None and not model.quantization.calibrated:
                deadline = settings.deadline_for(0.3 if schedule.steps else 1)
                self.calibrate(model, calibration_rows(model), self.listener, deadline)
            can_judge = self.held_out is not None and schedule.steps > 0
            trainer = Trainer(
                model,
                self.teacher,
                feeder,
                schedule,
                settings,
                self.listener,
                self.store,
                name,
                judge if can_judge else None,
            )
            history = trainer.run(saved)
        model.eval()
        return history


def _feeder(model: QuantizedModel, data: Data, settings: Settings) -> Feeder:
    return Feeder(model, data, settings.batch_size or default_batch_size(model))


def _synthetic_rows(
    reference: QuantizedModel, task: Task, settings: Settings, listener: Listener, store: Store
) -> Rows:
    if saved := store.load("synthetic"):
        feed = saved[0]
    else:
        with torch.enable_grad():
            feed = distributed.from_first(
                synthesise(reference, task, listener, settings.deadline_for(0.4))
            )
        store.save("synthetic", feed, {})
    return SyntheticRows(feed, reference.quantization.capture)


class _Warnings(Listener):
    def note(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


@torch.inference_mode(False)
def finetune(
    model: QuantizedModel,
    data: Data | None = None,
    teacher: nn.Module | None = None,
    epochs: int | None = None,
    *,
    val_data: Data | None = None,
    lr: float | None = None,
    seed: int = 0,
    loss: Callable[[Any, Tensor], Tensor] | None = None,
    metric: Callable[[Any, Tensor], float | Tensor] | None = None,
    precision: str = "auto",
    accumulate: int = 1,
    time_limit: float | None = None,
) -> History:
    """Calibrate and fine-tune a converted model in place, on its device. It ends in eval mode.

    Args:
        model: The result of `convert`.
        data: A DataLoader or list of batches: inputs, (inputs, labels) or a dict by argument name.
            Without data, inputs are synthesised from the float model.
        teacher: The float model to distil from. It is not changed.
        epochs: 0 only calibrates. By default 2, or more where the rows are few.
        val_data: Batches on which to choose the best epoch. By default rows are held out from a
            plain DataLoader; with other data the last epoch is kept.
        lr: The peak learning rate. By default it follows from the size of the weights.
        seed: Makes a run on the CPU repeatable.
        loss: `loss(outputs, labels)`, in place of cross-entropy or the squared error.
        metric: `metric(outputs, labels)`, a batch's mean with higher being better.
        precision: fp32, or bf16 or fp16 for autocast; auto takes bf16 where it is faster.
            The weights stay in fp32.
        accumulate: The number of batches for each optimiser step.
        time_limit: Seconds into which the schedule is fitted.
    """
    if not isinstance(model, QuantizedModel):
        raise InputError("Only a converted model can be fine-tuned. Call convert first.")
    batch_size = getattr(data, "batch_size", None)
    if LoaderRows.fits(data):
        data = LoaderRows(data, len(model.quantization.capture.inputs))  # type: ignore[arg-type]
    deadline = math.inf if time_limit is None else time.monotonic() + time_limit
    settings = Settings(epochs, lr, batch_size, seed, precision, accumulate, loss, metric, deadline)
    return Tuner.prepare(model, teacher, data, val_data, settings, _Warnings(), Store()).tune(model)
