"""Find the smallest model that stays within a number of points of the float one."""

from collections.abc import Callable
from dataclasses import dataclass

from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan
from quantize_tool.run import distributed
from quantize_tool.run.run import Stage
from quantize_tool.search.frontier import Frontier
from quantize_tool.support.batches import Data
from quantize_tool.support.errors import BudgetMissed
from quantize_tool.support.options import Option
from quantize_tool.tasks.scoring import Score
from quantize_tool.training.loop import History
from quantize_tool.training.tuning import Tuner

#: The most trainings. The third is only for when neither of the others met the budget.
MOST_ROUNDS = 3
#: Another round is not worth its time for less than this share of the size.
_WORTH_A_ROUND = 0.15


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    model: QuantizedModel
    history: History
    score: Score


@dataclass
class BudgetSearch:
    tuner: Tuner
    build: Callable[[Plan], QuantizedModel]
    judged_on: Data
    max_drop: float
    frontier: Frontier
    #: Builds a slower and more exact model, for when no other meets the budget.
    build_exactly: Callable[[Plan], QuantizedModel] | None = None

    def find(self) -> Attempt:
        """Quick fits along the best plans find the size; a whole run then has to confirm it."""
        attempts = [self._attempt(self._first_guess(), 0)]
        while len(attempts) < MOST_ROUNDS and not self.tuner.run.is_late_anywhere():
            last, is_met = attempts[-1], any(self._is_safe(found.score) for found in attempts)
            if is_met and len(attempts) > 1:
                break
            # The drop is taken to change in step with the summed error.
            factor = 0.8 * self._room(last.score) / max(last.score.drop, self.max_drop / 8, 1e-9)
            factor = factor if is_met else min(factor, 0.6) / len(attempts) ** 2
            plan = self.frontier.smallest(self._error(last.plan) * factor)
            saves_little = self._bytes(plan) > (1 - _WORTH_A_ROUND) * self._bytes(last.plan)
            if plan == last.plan or (is_met and saves_little):
                break
            attempts.append(self._attempt(plan, len(attempts)))
        safe = [found for found in attempts if self._is_safe(found.score)]
        closest = min(attempts, key=lambda found: found.score.drop)
        is_missed = not safe and closest.score.drop > self.max_drop
        if is_missed and self.build_exactly and not self.tuner.run.is_late_anywhere():
            closest = self._attempt(closest.plan, len(attempts), self.build_exactly)
        if not safe and closest.score.drop > self.max_drop:
            raise BudgetMissed(
                f"No model came within {self.max_drop:g} points of float; the closest lost "
                f"{closest.score.drop:.2f}. Allow a larger {Option('max_drop')}, more "
                f"{Option('epochs')} or more time, or keep sensitive layers in float with "
                f"{Option('keep', 'GLOB=float')}."
            )
        return min(safe, key=lambda a: self._bytes(a.plan), default=closest)

    def _first_guess(self) -> Plan:
        """Bisect on the summed error, with fits on few rows and no tuning."""
        tuner, frontier = self.tuner, self.frontier
        if saved := tuner.run.store.load("guess"):
            return frontier.smallest(saved[1]["error"])
        allowed = self.max_drop / (1 if tuner.settings.epochs == 0 else frontier.kept_by_tuning)
        trials = tuner.run.for_stage(Stage.TRYING_SIZES)
        error = failed = self._error(frontier.smallest(1e300))
        passed = 0.0
        for number in range(frontier.quick_fits):
            tuner.run.listener.progress("Trying sizes", number / frontier.quick_fits)
            if trials.is_late_anywhere():
                break
            model = self.build(frontier.smallest(error))
            tuner.calibrator.calibrate_quickly(model, trials)
            score = distributed.from_first(tuner.score(model, self.judged_on))
            room = allowed - self.max_drop + self._room(score)
            passed, failed = (error, failed) if score.drop <= room else (passed, error)
            if passed == failed:
                break
            factor = min(max(room / max(score.drop, 1e-9), 0.02), 0.7)
            error = (passed * failed) ** 0.5 if passed else failed * factor
        tuner.run.listener.progress("Trying sizes", 1)
        # Sums in another order may round the other way.
        error = (passed or error) * (1 + 1e-9)
        tuner.run.store.save("guess", {}, {"error": error})
        return frontier.smallest(error)

    def _error(self, plan: Plan) -> float:
        return sum(self.frontier.errors_of(plan).values())

    def _bytes(self, plan: Plan) -> int:
        return self.frontier.bytes_of(plan)

    def _room(self, score: Score) -> float:
        """The budget less a one-sided 95% bound, so that it also holds on rows not seen here."""
        return self.max_drop - min(1.645 * score.standard_error, self.max_drop / 2)

    def _is_safe(self, score: Score) -> bool:
        return score.drop <= self._room(score)

    def _attempt(
        self, plan: Plan, number: int, build: Callable[[Plan], QuantizedModel] | None = None
    ) -> Attempt:
        model, name = (build or self.build)(plan), f"round{number}"
        run = self.tuner.run
        run = (
            run
            if build or number + 1 == MOST_ROUNDS
            else run.for_stage(Stage.ROUND_BEFORE_THE_LAST)
        )
        history = self.tuner.tune(model, name, run)
        score = distributed.from_first(self.tuner.score(model, self.judged_on))
        found = score.headline
        self.tuner.run.listener.note(
            f"Round {number + 1}, with {self._bytes(plan):,} bytes of weights: "
            f"{found.measure.name} {found.quantized:.2f}, against {found.float_model:.2f} in float."
        )
        return Attempt(plan, model, history, score)
