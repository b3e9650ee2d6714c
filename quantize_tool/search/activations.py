"""Choose each layer's activations: those that save more time than they add error."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from quantize_tool.fitting.calibrator import Calibrator
from quantize_tool.fitting.rounding_costs import Costs, RoundingCosts
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.integer_inputs import INT6
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan
from quantize_tool.run import distributed
from quantize_tool.run.run import Run, Stage
from quantize_tool.schemes.presets import FLOAT, INT8
from quantize_tool.search.layer_time import float_time, time_saved
from quantize_tool.support.seeding import own_randomness

_STAGE = "Choosing activations"
#: A choice has the least time * error ** this, so 10% more error has to save about 5% of the time.
_ERROR_POWER = 0.5
#: The error that rounding may add, as a multiple of that of the weights.
_MOST_ADDED = 1.0
#: How far the real error may lie above the predicted one, and how often to choose again.
_OVERRUN, _TRIES = 1.25, 3


@dataclass(frozen=True)
class Activations:
    #: The layers that do not stay in float.
    by_layer: Mapping[str, str] = field(default_factory=dict)
    #: The layers that would be faster, but that rounding would cost too much.
    spared: tuple[str, ...] = ()
    #: The task's distance that the roundings add.
    error: float = 0.0

    def given_to(self, plan: Plan) -> Plan:
        changed = {name: replace(plan[name], activations=k) for name, k in self.by_layer.items()}
        return dict(plan) | changed

    def described(self, weight_error: float) -> str:
        """What was chosen and what it costs, for the user. Empty if there was no choice."""
        counts, sentences = Counter(self.by_layer.values()), []
        if kinds := [f"{kind} in {counts[kind]}" for kind in (INT8, INT6) if counts[kind]]:
            share = self.error / weight_error
            part = f"about {share:.0%}" if share >= 0.01 else "under 1%"
            cost = f"adds {part} to the error of the weights"
            sentences.append(
                f"The activations are {' and '.join(kinds)} layer(s), which "
                f"{cost if share <= 1 else 'costs more than the weights do, but next to nothing'}."
            )
        if self.spared:
            sentences.append(
                f"Rounding would cost too much in {len(self.spared)} layer(s), such as "
                f"{self.spared[0]}, which so run at float's speed."
            )
        return " ".join(sentences)


class ActivationSearch:
    """Measures once, and then chooses for any error of the weights.

    Args:
        calibrator: Gives the rows and the task.
        free: The layers whose activations it may choose.
        kinds: Those that the target runs faster than floats.
        arithmetic: The target's.
        run: Its store keeps the measurements.
    """

    def __init__(
        self,
        calibrator: Calibrator,
        free: Collection[str],
        kinds: Collection[str],
        arithmetic: Arithmetic,
        run: Run,
    ) -> None:
        weighing, self._run, self._seed = calibrator.weighing, run, calibrator.seed
        reference, stage = weighing.feeder.model, run.for_stage(Stage.CHOOSING_ACTIVATIONS)
        self._saved = (
            {n: x for n, x in time_saved(reference, kinds).items() if n in free} if free else {}
        )
        self._costs: Costs = {}
        if not self._saved:
            return
        self._float_time = float_time(reference)
        run.listener.progress(_STAGE, 0)
        batches = weighing.rows_for_roundings(stage)
        self._measure = RoundingCosts(reference, weighing.task, arithmetic, batches)
        if saved := run.store.load("activations"):
            self._costs = saved[1]["costs"]
        else:
            six_bits = [name for name, kinds in self._saved.items() if INT6 in kinds]
            with own_randomness(self._seed):
                self._costs = distributed.from_first(self._measure.predict(self._saved, six_bits))
            run.store.save("activations", {}, {"costs": self._costs})
        run.listener.progress(_STAGE, 1)

    @property
    def has_choices(self) -> bool:
        return bool(self._saved)

    def distance_of(self, model: QuantizedModel) -> float:
        """From the float model, on the rows of the choice."""
        with own_randomness(self._seed):
            return float(distributed.from_first(self._measure.distance(model)))

    def predicted(self, other_error: float) -> Activations:
        """The best choice by the gradients alone, beside the error that the model has anyway."""
        return best_choice(self._saved, self._costs, self._float_time, other_error)

    def checked(self, other_error: float) -> tuple[Activations, float]:
        """The same, run on the rows, and chosen anew while it costs far more than predicted.

        Also returns how many times the predictions understate; infinity if they say nothing.
        """
        understated = 1.0
        for _ in range(_TRIES):
            found = self.predicted(other_error / understated)
            if not found.by_layer or self._run.is_late_anywhere():
                return found, understated
            error = self.distance_of(self._measure.fitted(found.by_layer))
            if other_error + error <= _OVERRUN * (other_error + understated * found.error):
                return replace(found, error=error), understated
            if not (found.error and error < math.inf):
                break
            understated = error / found.error
        return Activations(spared=tuple(self._saved)), math.inf


def best_choice(saved: Costs, errors: Costs, float_time: float, other_error: float) -> Activations:
    """Take layers to int8 and then on to int6, the cheapest first, as far as is best."""
    best, best_time = Activations(), float_time
    for before, kind in ((FLOAT, INT8), (INT8, INT6)):
        steps = {
            name: (
                times[kind] - times.get(before, 0),
                max(errors[name][kind] - errors[name].get(before, 0), 0),
            )
            for name, times in saved.items()
            if kind in times and best.by_layer.get(name, FLOAT) == before
        }
        chosen, time, error = dict(best.by_layer), best_time, best.error
        for name in sorted(steps, key=lambda name: steps[name][1] / steps[name][0]):
            chosen[name], time, error = kind, time - steps[name][0], error + steps[name][1]
            growth = (other_error + error) / (other_error + best.error)
            is_allowed = error <= _MOST_ADDED * other_error
            if is_allowed and time * growth**_ERROR_POWER < best_time:
                best, best_time = Activations(dict(chosen), (), error), time
    return replace(best, spared=tuple(name for name in saved if name not in best.by_layer))
