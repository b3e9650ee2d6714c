"""`activations="auto"`: choose them beside the weights of a plan, a size or a budget."""

import math
import sys
from collections.abc import Collection
from dataclasses import astuple, dataclass, field
from functools import cached_property

from quantize_tool.fitting.calibrator import Calibrator
from quantize_tool.graph.plan import Plan
from quantize_tool.job.job import Job
from quantize_tool.run import distributed
from quantize_tool.run.run import Run
from quantize_tool.schemes.presets import INT8
from quantize_tool.search.activations import Activations, ActivationSearch
from quantize_tool.search.frontier import Frontier
from quantize_tool.search.sizing import SizeSearch
from quantize_tool.support.errors import InputError, ValidationError, first_line
from quantize_tool.support.options import Option
from quantize_tool.targets.target import Target

#: How many times as large the weights' error may become for the bytes of further nodes.
_MOST_FOR_NODES = 1.5


@dataclass
class AutoActivations:
    job: Job
    calibrator: Calibrator
    #: The layers whose activations it may choose. With none, it changes and measures nothing.
    free: Collection[str]
    target: Target
    run: Run
    #: Times the error that the curvature predicts for a plan, the one to choose against.
    _correction: float = field(default=0.0, init=False)

    @cached_property
    def _search(self) -> ActivationSearch:
        kinds = self.target.fast_activations
        return ActivationSearch(self.calibrator, self.free, kinds, self.job.arithmetic, self.run)

    @property
    def _harmless(self) -> float:
        task = self.calibrator.task
        return min(each.harmless_distance for each in (task, *task.others))

    def for_plan(self, plan: Plan) -> Plan:
        if not self._search.has_choices:
            return plan
        chosen, error, _ = self._choose(plan, self._harmless)
        self._tell(chosen, error)
        return chosen.given_to(plan)

    def for_size(self, sizes: SizeSearch, frontier: Frontier) -> tuple[Activations, SizeSearch]:
        """The activations, and the search for files that have them. Their nodes take bytes too."""
        if not self._search.has_choices:
            return Activations(), sizes
        expected = sizes.expected_error(frontier)
        chosen, error, _ = self._choose(frontier.smallest(expected), self._harmless)
        if chosen.by_layer:
            rounding = sizes.building(lambda plan: self.job.converted(chosen.given_to(plan)))
            growth = rounding.expected_error(frontier) / expected
            if growth * error > _MOST_FOR_NODES * error + self._harmless:
                self.run.listener.note(
                    "The activations stay in float, as the nodes that round them would take too "
                    "much of so small a file. For speed, convert with "
                    f"{Option('activations', INT8)}."
                )
                return Activations(), sizes
            sizes = rounding
        self._tell(chosen, error)
        return chosen, sizes

    def prepare_for_budget(self, frontier: Frontier) -> bool:
        """Check the predictions on one plan. Returns whether any plan may get other activations."""
        if self._search.has_choices:
            curve = frontier.curve()
            middle = frontier.smallest(curve[len(curve) // 2][1])
            _, error, understated = self._choose(middle, 0)
            self._correction = error / understated / _predicted(frontier, middle)
        return self._correction > 0

    def for_budget(self, frontier: Frontier, plan: Plan, tells: bool = False) -> Plan:
        """One of the frontier's plans with its activations. Finer weights leave more in float."""
        if not (error := self._correction * _predicted(frontier, plan)):
            return plan
        chosen = self._search.predicted(error)
        if tells:
            self._tell(chosen, error)
        return chosen.given_to(plan)

    def _choose(self, plan: Plan, harmless: float) -> tuple[Activations, float, float]:
        """`ActivationSearch.checked` with the error of the plan's weights in between.

        A resumed run takes the saved answer, as its rows may be others.
        """
        if saved := self.run.store.load("choice"):
            by_layer, spared, *numbers = saved[1]["choice"]
            return Activations(by_layer, tuple(spared), numbers[0]), numbers[1], numbers[2]
        error = self._weight_error(plan)
        chosen, understated = self._search.checked(error + harmless)
        # A trial of a decoder's Linear layers would take minutes, and the run's peak of memory.
        is_sure = self.job.shipped and all(
            self.job.sites[n].kind != "conv" for n in chosen.by_layer
        )
        if chosen.by_layer and not is_sure and not self._exports(chosen.given_to(plan)):
            chosen, understated = Activations(), math.inf
        self.run.store.save("choice", {}, {"choice": [*astuple(chosen), error, understated]})
        return chosen, error, understated

    def _weight_error(self, plan: Plan) -> float:
        """Measured after a quick fit, since the curvature can overstate it many times."""
        model = self.job.converted(plan).to(self.calibrator.feeder.device)
        self.calibrator.calibrate_quickly(model, self.run)
        return max(self._search.distance_of(model), sys.float_info.min)

    def _exports(self, plan: Plan) -> bool:
        """Found out now, and not after the tuning."""
        problem = ""
        if self.run.is_first_process:
            try:
                self.job.trial_size(self.job.converted(plan), self.target, True)
            except (InputError, ValidationError) as error:
                problem = first_line(error)
        if problem := distributed.from_first(problem):
            self.run.listener.note(
                f"The activations stay in float, as a file that rounds them fails: {problem}"
            )
        return not problem

    def _tell(self, chosen: Activations, weight_error: float) -> None:
        if text := chosen.described(weight_error):
            self.run.listener.note(text)


def _predicted(frontier: Frontier, plan: Plan) -> float:
    return max(sum(frontier.errors_of(plan).values()), sys.float_info.min)
