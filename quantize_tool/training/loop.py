"""The training loop: steps, checks that keep the best state, saving and resuming."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace

import torch
from torch import Tensor, nn

from quantize_tool.fitting.augmenting import augment, mirrored
from quantize_tool.fitting.norms import reestimate_norms
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel, device_of
from quantize_tool.graph.running import Runner
from quantize_tool.run import distributed
from quantize_tool.run.run import Run
from quantize_tool.run.store import Entry, under_prefix, with_prefix
from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import QuantizeError
from quantize_tool.support.seeding import seed_for, seed_torch
from quantize_tool.support.signals import stop_signals
from quantize_tool.training.defaults import Schedule
from quantize_tool.training.optimizer import UnitAdam, parameter_units
from quantize_tool.training.settings import Settings
from quantize_tool.training.teacher import Teacher

SAVE_SECONDS = 180
_NORM_ROWS = 4096
#: The shares of a run after which the teacher is weighed against the labels.
_WEIGHINGS = (0.03, 0.08, 0.2, 0.4, 0.7)


@dataclass
class History:
    """How a fine-tuning run went."""

    #: The loss of each step.
    losses: list[float] = field(default_factory=list)
    #: (step, score) at each check on held-out rows; higher is better. Step 0 is calibration alone.
    checks: list[tuple[int, float]] = field(default_factory=list)
    #: The step whose state the model has.
    kept_step: int = 0
    learning_rate: float = 0.0
    #: How much of its weight in the loss the teacher kept, at each weighing against the labels.
    teacher_shares: list[float] = field(default_factory=list)


def beats(score: float, noise: float, checks: list[tuple[int, float]]) -> bool:
    """Whether a state is better than those checked before.

    `noise` is given where the rows flatter calibration, which must then win by more than luck.
    """
    bars = (earlier if step else earlier - 2 * noise for step, earlier in checks)
    return not math.isnan(score) and not any(score < bar for bar in bars)


class _StepLoss(nn.Module):
    """The whole forward pass as one module, which DistributedDataParallel needs."""

    def __init__(self, model: QuantizedModel, teacher: Teacher, schedule: Schedule) -> None:
        super().__init__()
        self.model, self._teacher, self._schedule = model, teacher, schedule
        self._runner = Runner(model)
        self.objective = schedule.objective

    def forward(self, sample: FeedBatch) -> Tensor:
        objective = self.objective
        if self._schedule.mirrors:
            sample = mirrored(sample, 0.5)
        if self._schedule.augments:
            varied = augment(sample)
            if objective.label_weight:
                return (self._loss(sample) + self._loss(varied)) / 2
            sample = varied
        return self._loss(sample)

    def _loss(self, sample: FeedBatch) -> Tensor:
        objective = self.objective
        teacher = self._teacher(sample, objective.features) if objective.teacher_weight else None
        return objective(self.model, sample, self._runner(sample.feed, objective.features), teacher)


@dataclass
class Trainer:
    model: QuantizedModel
    teacher: Teacher
    feeder: Feeder
    schedule: Schedule
    settings: Settings
    run: Run
    name: str
    #: Scores the model as it stands, with the noise for `beats`; None if there are no steps.
    judge: Callable[[], tuple[float, float]] | None
    #: Gives `evidence.teacher_share` for the model as it stands; None if nothing can tell.
    weigh: Callable[[], float] | None = None

    def train(self, saved: Entry | None) -> History:
        self._history = History(learning_rate=self.schedule.learning_rate)
        self._units = under_prefix("units", saved[0]) if saved else {}
        if self.schedule.steps and not saved:
            self._units = parameter_units(self.model, self.feeder.first.feed)
        device = device_of(self.model)
        self._scaler = torch.amp.GradScaler(
            device.type, enabled=self.schedule.dtype == torch.float16
        )
        self._best: dict[str, Tensor] = {}
        if saved is None:
            self._check()
            self._save()
        else:
            self._restore(saved)
        if saved is None or not saved[1]["finished"]:
            with _interruptions(self.run.store.folder is not None) as interrupted:
                self._take_steps(interrupted, under_prefix("optimizer", saved[0]) if saved else {})
            self.model.load_state_dict(self._best)
            self._save(finished=True)
        self.model.zero_grad()
        return self._history

    def _take_steps(self, interrupted: threading.Event, moments: dict[str, Tensor]) -> None:
        schedule, losses = self.schedule, self._history.losses
        if len(losses) == schedule.steps:
            return
        self._optimizer = UnitAdam(
            self.model, self._units, schedule.weight_rate, schedule.other_rate
        )
        self._optimizer.restore(moments)
        repeats = schedule.steps * self.settings.accumulate > self.feeder.batches_per_epoch
        caches = repeats and not schedule.objective.features and not schedule.augments
        caches = caches and bool(schedule.objective.teacher_weight) and not schedule.mirrors
        if caches and not self.run.has_time_limit:
            with self._autocast():
                self.teacher.remember(self.feeder)
        local_loss = _StepLoss(self.model, self.teacher, schedule)
        step_loss: nn.Module = local_loss
        if distributed.world_size() > 1:
            step_loss = nn.parallel.DistributedDataParallel(
                step_loss, find_unused_parameters=True, broadcast_buffers=False
            )
        samples = self.feeder.shuffled(self.settings.seed, len(losses) * self.settings.accumulate)
        started = last_save = time.monotonic()
        first_done = done = len(losses) / schedule.steps
        while done < 1:
            self._weigh_teacher(local_loss, done)
            self._optimizer.set_progress(done + min(0.5 / schedule.steps, (1 - done) / 2))
            loss, rows = self._step(step_loss, samples)
            now = time.monotonic()
            # Keep the time of the last check free.
            allowed = max(self.run.deadline - self._check_seconds - started, 1e-9)
            by_clock = first_done + (1 - first_done) * (now - started) / allowed
            by_clock, diverged, must_save, must_stop = distributed.largest(
                [
                    by_clock,
                    not math.isfinite(loss),
                    now - last_save > SAVE_SECONDS,
                    interrupted.is_set(),
                ]
            )
            if diverged:
                self.model.load_state_dict(self._best)
                raise QuantizeError(
                    f"The loss is not finite at step {len(losses) + 1}. The model keeps its last "
                    f"good state, from step {self._history.kept_step}. Lower the learning rate "
                    f"(it was {schedule.learning_rate:.2g}), and check the data for huge values."
                )
            losses.append(loss)
            done = min(max(len(losses) / schedule.steps, by_clock), 1)
            self.run.listener.progress("Fine-tuning", done, loss, rows * distributed.world_size())
            is_trial = len(losses) == schedule.trial_step
            is_check = len(losses) % schedule.steps_per_check == 0 or done == 1 or is_trial
            if is_check:
                self._check()
            if is_trial and not self._history.kept_step:
                self.run.listener.progress("Fine-tuning", done := 1)
            if (is_check or must_save or must_stop) and done < 1:
                self._save()
                last_save = time.monotonic()
            if must_stop and done < 1:
                raise KeyboardInterrupt
        self.teacher.remember(None)

    def _weigh_teacher(self, step_loss: _StepLoss, done: float) -> None:
        """Lower the teacher's weight where the labels know more, as it holds the student back."""
        shares, objective = self._history.teacher_shares, self.schedule.objective
        if self.weigh is not None and len(shares) < sum(done >= at for at in _WEIGHINGS):
            shares.append(distributed.from_first(self.weigh()))
        if shares:
            weight = objective.teacher_weight * shares[-1]
            step_loss.objective = replace(objective, label_weight=1 - weight, teacher_weight=weight)

    def _step(self, step_loss: nn.Module, samples: Iterator[FeedBatch]) -> tuple[float, int]:
        settings, step = self.settings, len(self._history.losses)
        if self.model.training != self.schedule.train_mode:
            self.model.train(self.schedule.train_mode)
        self.model.zero_grad()
        total, rows = 0.0, 0
        for part in range(settings.accumulate):
            sample = next(samples)
            seed_torch(seed_for(settings.seed, step, part, distributed.rank()))
            is_last = part == settings.accumulate - 1
            unsynced = getattr(step_loss, "no_sync", contextlib.nullcontext)
            with contextlib.nullcontext() if is_last else unsynced():
                with self._autocast():
                    loss = step_loss(sample) / settings.accumulate
                torch.autograd.backward(self._scaler.scale(loss))
            total, rows = total + float(loss.detach()), rows + len(sample)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return total, rows

    def _autocast(self) -> torch.autocast:
        dtype = self.schedule.dtype
        return torch.autocast(self.feeder.device.type, dtype, enabled=dtype != torch.float32)

    def _check(self) -> None:
        """Refresh BatchNorm, score the model, and keep its state if it is the best so far."""
        history, started = self._history, time.monotonic()
        step = len(history.losses)
        if step and self.schedule.train_mode:
            rows = min(_NORM_ROWS, max(256, step * self.feeder.batch_size // 8))
            runner = Runner(self.model)
            samples = self.feeder.draw(rows, self.settings.seed)
            reestimate_norms(self.model, (runner.prepare(sample.feed) for sample in samples))
        self.model.eval()
        state = self.model.state_dict()
        distributed.broadcast(state.values())
        is_best = all(bool(tensor.isfinite().all()) for tensor in self.model.parameters())
        if self.judge is not None:
            score, noise = distributed.from_first(self.judge())
            is_best = is_best and beats(score, noise, history.checks)
            history.checks.append((step, score))
        if is_best or not self._best:
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
            history.kept_step = step
        self._check_seconds = 2 * (time.monotonic() - started)

    def _save(self, finished: bool = False) -> None:
        tensors = with_prefix("best", self._best) | with_prefix("units", self._units)
        if not finished and self._history.losses:
            tensors |= with_prefix("model", self.model.state_dict())
            tensors |= with_prefix("optimizer", self._optimizer.tensors())
        facts = {
            "history": asdict(self._history),
            "scaler": self._scaler.state_dict(),
            "finished": finished,
        }
        self.run.store.save(self.name, tensors, facts)

    def _restore(self, saved: Entry) -> None:
        tensors, facts = saved
        self._history, self._check_seconds = History(**facts["history"]), 0.0
        self._history.checks = [(step, score) for step, score in self._history.checks]
        self._best = under_prefix("best", tensors)
        self.model.load_state_dict(under_prefix("model", tensors) or self._best)
        self._scaler.load_state_dict(facts["scaler"])


@contextlib.contextmanager
def _interruptions(catch: bool) -> Iterator[threading.Event]:
    """Turn Ctrl-C and the like into a flag, so that the step can end and be saved first."""
    event = threading.Event()
    if not catch or threading.current_thread() is not threading.main_thread():
        yield event
        return

    def flag(*_: object) -> None:
        if event.is_set():
            raise KeyboardInterrupt
        event.set()

    previous = {number: signal.signal(number, flag) for number in (signal.SIGINT, *stop_signals())}
    try:
        yield event
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
