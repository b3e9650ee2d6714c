"""Find the smallest model that stays within a number of points of the float one."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from quantize_tool.fitting.calibration import calibration_rows
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.schemes.presets import FLOAT, INT8, weight_quantizer
from quantize_tool.support.batches import Batch, Data
from quantize_tool.support.errors import QuantizeError
from quantize_tool.support.listener import Listener
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.scoring import Score
from quantize_tool.training import distributed
from quantize_tool.training.loop import History
from quantize_tool.training.tuning import Tuner

MOST_ROUNDS = 5
_SENSITIVITY_ROWS = 128
#: Another round is not worth its time for less than this share of the size.
_WORTH_A_ROUND = 0.15
_REASON = "raised to meet --max-drop"


class BudgetMissed(QuantizeError):
    pass


@dataclass(frozen=True)
class _Rung:
    """A plan, its bytes of codes, and the sum of its layers' measured errors."""

    plan: Plan
    size: float
    error: float


@dataclass(frozen=True)
class Attempt:
    model: QuantizedModel
    history: History
    score: Score


def _steps_up(choice: LayerConfig) -> list[LayerConfig]:
    """The choice, then each larger one. Layers that were kept or chosen by name stay."""
    if choice.pinned or choice.scheme in (FLOAT, INT8):
        return [choice]
    is_binary = weight_quantizer(choice.scheme, 1).encoding == "binary"
    ternary = [replace(choice, scheme="ttq", reason=_REASON)] if is_binary else []
    return [choice, *ternary, LayerConfig(INT8, FLOAT, _REASON)]


def _bytes_per_weight(choice: LayerConfig) -> float:
    return choice.format.bits / 8 if choice.format else 4


def _margin(score: Score, max_drop: float) -> float:
    """A one-sided 95% bound, so that the budget also holds on rows not seen here."""
    return min(1.645 * score.standard_error, max_drop / 2)


@dataclass
class Search:
    tuner: Tuner
    build: Callable[[Plan], QuantizedModel]
    judged_on: Data
    max_drop: float

    def run(self, start: Plan) -> Attempt:
        """Tune `start`; then raise the most sensitive layers, and bisect on how many."""
        attempt = self._attempt(start, 0)
        if self._is_safe(attempt.score):
            return attempt
        ladder = self._ladder(start)
        closest, best, failed, passed = attempt, None, 0, len(ladder)
        for number in range(1, MOST_ROUNDS):
            if failed + 1 >= passed or self._is_out_of_time():
                break
            if best is not None:
                if ladder[failed].size > (1 - _WORTH_A_ROUND) * ladder[passed].size:
                    break
                middle = math.sqrt(ladder[failed].size * ladder[passed].size)
                index = min(range(failed + 1, passed), key=lambda i: abs(ladder[i].size - middle))
            elif number == MOST_ROUNDS - 1:
                index = len(ladder) - 1
            else:
                # The drop is taken to shrink in step with the summed error.
                room = self.max_drop - _margin(attempt.score, self.max_drop)
                wanted = ladder[failed].error * min(room / max(attempt.score.drop, 1e-9), 0.8)
                later = range(failed + 1, len(ladder))
                index = next((i for i in later if ladder[i].error <= wanted), len(ladder) - 1)
            attempt = self._attempt(ladder[index].plan, number)
            if self._is_safe(attempt.score):
                best, passed = attempt, index
            else:
                failed = index
                closest = min(closest, attempt, key=lambda found: found.score.drop)
        if best is None and closest.score.drop > self.max_drop:
            raise BudgetMissed(
                f"No model came within {self.max_drop:g} points of float; the closest lost "
                f"{closest.score.drop:.2f}. Allow a larger --max-drop, more --epochs or more "
                "time, or keep sensitive layers in float with --keep GLOB=float."
            )
        return best or closest

    def _is_safe(self, score: Score) -> bool:
        return score.drop + _margin(score, self.max_drop) <= self.max_drop

    def _is_out_of_time(self) -> bool:
        return bool(distributed.largest([time.monotonic() > self.tuner.settings.deadline])[0])

    def _attempt(self, plan: Plan, number: int) -> Attempt:
        model, name = self.build(plan), f"round{number}"
        history = self.tuner.tune(model, name, time_share=1 / (MOST_ROUNDS - number))
        score = distributed.from_first(self.tuner.score(model, self.judged_on))
        found = score.headline
        raised = sum(choice.reason == _REASON for choice in plan.values())
        self.tuner.listener.note(
            f"Round {number + 1}, with {raised} layer(s) raised: {found.measure.name} "
            f"{found.quantized:.2f}, against {found.float_model:.2f} in float."
        )
        return Attempt(model, history, score)

    def _errors(self, start: Plan) -> dict[str, list[float]]:
        """For each layer and step up, the output error when that layer alone is quantized."""
        tuner = self.tuner
        if saved := tuner.store.load("sensitivity"):
            return saved[1]
        reference, deadline = tuner.teacher.reference, tuner.settings.deadline_for(0.2)
        rows = min(_SENSITIVITY_ROWS, calibration_rows(reference))
        with own_randomness(tuner.settings.seed):
            samples = tuner.feeder(reference).draw(rows, tuner.settings.seed + 1)
            probe = [Batch(kwargs=sample.feed) for sample in samples]
        errors: dict[str, list[float]] = {}
        for number, (name, choice) in enumerate(start.items()):
            errors[name] = []
            for step in _steps_up(choice)[:-1]:
                model = self.build({name: step})
                if not self._is_out_of_time():
                    tuner.calibrate(model, rows, Listener(), deadline)
                errors[name].append(tuner.score(model, probe).distillation_loss)
            errors[name].append(0.0)
            tuner.listener.progress("Ranking layers", (number + 1) / len(start))
        errors = dict(distributed.from_first(errors))
        if distributed.largest([time.monotonic() > deadline])[0]:
            tuner.listener.note(
                "The time ran out while the layers were ranked, so the later ones were measured "
                "with less calibration. A longer --time-limit may find a smaller model."
            )
        else:
            tuner.store.save("sensitivity", {}, errors)
        return errors

    def _ladder(self, start: Plan) -> list[_Rung]:
        """Ever larger plans. Each takes the step up that removes most error for its bytes."""
        errors, sites = self._errors(start), self.tuner.teacher.reference.quantization.capture.sites
        steps = {name: _steps_up(choice) for name, choice in start.items()}
        sizes = {n: [sites[n].size * _bytes_per_weight(c) for c in steps[n]] for n in start}
        level = dict.fromkeys(start, 0)

        def gain(name: str) -> float:
            now = level[name]
            added = max(sizes[name][now + 1] - sizes[name][now], 1)
            return (errors[name][now] - errors[name][now + 1]) / added

        ladder = []
        while True:
            plan = {name: steps[name][at] for name, at in level.items()}
            totals = (
                sum(table[name][at] for name, at in level.items()) for table in (sizes, errors)
            )
            ladder.append(_Rung(plan, *totals))
            movable = [name for name in start if level[name] + 1 < len(steps[name])]
            if not movable:
                return ladder
            level[max(movable, key=gain)] += 1
