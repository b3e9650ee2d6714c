"""Choose each layer's activations: the most time saved for an error that is allowed."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from quantize_tool.fitting.calibrator import Calibrator
from quantize_tool.fitting.rounding_costs import Costs, RoundingCosts
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.integer_inputs import INT6
from quantize_tool.graph.plan import Plan
from quantize_tool.run import distributed
from quantize_tool.run.run import Run, Stage
from quantize_tool.schemes.presets import FLOAT, INT8
from quantize_tool.search.layer_time import time_saved
from quantize_tool.support.seeding import own_randomness

_STAGE = "Choosing activations"
#: The error that rounded activations may add, as a share of that of the weights.
_SHARE = 0.25
#: How far the real distance may lie above the allowance, and how often to choose again.
_OVERRUN, _TRIES = 1.5, 3


@dataclass(frozen=True)
class Activations:
    #: The layers that do not stay in float.
    by_layer: Mapping[str, str] = field(default_factory=dict)
    #: The layers that would be faster, but that rounding would cost too much.
    spared: tuple[str, ...] = ()
    #: The task's distance that it adds, as a share of that of the weights.
    share: float = 0.0

    def given_to(self, plan: Plan) -> Plan:
        changed = {name: replace(plan[name], activations=k) for name, k in self.by_layer.items()}
        return dict(plan) | changed

    def described(self) -> str:
        counts = Counter(self.by_layer.values())
        kinds = " and ".join(f"{kind} in {counts[kind]}" for kind in (INT8, INT6) if counts[kind])
        text = (
            f"The activations are {kinds} layer(s), which adds about {self.share:.0%} to the error "
            "of the weights."
        )
        spared = f"{len(self.spared)} layer(s), such as {min(self.spared, default='')}"
        return " ".join(
            [text] * bool(counts)
            + [f"Rounding would cost too much in {spared}, so they run at float's speed."]
            * bool(self.spared)
        )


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
        self._saved = {n: x for n, x in time_saved(reference, kinds).items() if n in free}
        self._costs: Costs = {}
        if not self._saved:
            return
        run.listener.progress(_STAGE, 0)
        batches = weighing.rows_for_roundings(stage)
        rows = sum(map(len, batches))
        self._measure = RoundingCosts(reference, weighing.task, arithmetic, lambda: batches, rows)
        if saved := run.store.load("activations"):
            self._costs = saved[1]["costs"]
        else:
            six_bits = [name for name, kinds in self._saved.items() if INT6 in kinds]
            with own_randomness(self._seed):
                self._costs = distributed.from_first(self._measure.predict(self._saved, six_bits))
            run.store.save("activations", {}, {"costs": self._costs})
        run.listener.progress(_STAGE, 1)

    def predicted(self, weight_error: float, least: float = 0) -> Activations:
        """The best choice by the gradients alone. It may always add the error `least`."""
        return self._within(max(_SHARE * weight_error, least), weight_error)

    def checked(self, weight_error: float, least: float = 0) -> Activations:
        """The same, run on the rows, and chosen anew while it costs far more than predicted."""
        allowed = aim = max(_SHARE * weight_error, least)
        for _ in range(_TRIES):
            found = self._within(aim, weight_error)
            if not found.by_layer or self._run.is_late_anywhere():
                return found
            with own_randomness(self._seed):
                distance = distributed.from_first(self._measure.distance(found.by_layer))
            if distance <= _OVERRUN * allowed:
                return replace(found, share=distance / weight_error)
            aim = found.share * weight_error * min(allowed / distance, 0.5)
        return Activations(spared=tuple(self._saved))

    def _within(self, allowed: float, weight_error: float) -> Activations:
        """Take the steps that save the most time for their error, while the errors fit."""
        chosen, spent = dict.fromkeys(self._saved, FLOAT), 0.0
        steps = [(name, kind) for name, kinds in self._saved.items() for kind in kinds]

        def change(table: Costs, step: tuple[str, str]) -> float:
            own = table[step[0]]
            return own[step[1]] - (own[INT8] if step[1] == INT6 else 0)

        def price(step: tuple[str, str]) -> tuple[float, bool]:
            own = change(self._costs, step) / change(self._saved, step)
            return (max(own, price((step[0], INT8))[0]), True) if step[1] == INT6 else (own, False)

        for name, kind in sorted(steps, key=price):
            cost = change(self._costs, (name, kind))
            if spent + cost <= allowed and (kind == INT8 or chosen[name] == INT8):
                chosen[name], spent = kind, spent + cost
        rounded = {name: kind for name, kind in chosen.items() if kind != FLOAT}
        return Activations(rounded, tuple(chosen.keys() - rounded.keys()), spent / weight_error)
