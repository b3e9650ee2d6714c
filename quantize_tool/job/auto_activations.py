"""`activations="auto"`: choose them beside the weights of a plan, a size or a budget."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from quantize_tool.fitting.calibrator import Calibrator
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan
from quantize_tool.job.job import Job
from quantize_tool.run.run import Run
from quantize_tool.schemes.presets import INT8
from quantize_tool.search.activations import Activations, ActivationSearch
from quantize_tool.search.frontier import Frontier
from quantize_tool.search.sizing import SizeSearch
from quantize_tool.support.options import Option
from quantize_tool.targets.target import Target

#: A distance that hardly any measure shows, and that is not worth time to avoid.
_HARMLESS_ERROR = 0.002
#: How many times as large the weights' error may become for the bytes of further nodes.
_MOST_FOR_NODES = 1.3


@dataclass
class AutoActivations:
    job: Job
    calibrator: Calibrator
    #: The layers whose activations it may choose. With none, it changes and measures nothing.
    free: Collection[str]
    target: Target
    run: Run

    @cached_property
    def _search(self) -> ActivationSearch:
        kinds = self.target.fast_activations
        return ActivationSearch(self.calibrator, self.free, kinds, self.job.arithmetic, self.run)

    def for_plan(self, plan: Plan) -> Plan:
        if not self._search.has_choices:
            return plan
        error = self._weight_error(plan)
        chosen = self._search.checked(error + _HARMLESS_ERROR)
        self._tell(chosen, error)
        return chosen.given_to(plan)

    def for_size(self, sizes: SizeSearch, frontier: Frontier) -> tuple[Activations, SizeSearch]:
        """The activations, and the search for files that have them. Their nodes take bytes too."""
        if not self._search.has_choices:
            return Activations(), sizes
        expected = sizes.expected_error(frontier)
        error = self._weight_error(frontier.smallest(expected))
        chosen = self._search.checked(error + _HARMLESS_ERROR)
        if chosen.by_layer:
            rounding = sizes.building(lambda plan: self.job.converted(chosen.given_to(plan)))
            if rounding.expected_error(frontier) > max(_MOST_FOR_NODES * expected, _HARMLESS_ERROR):
                self.run.listener.note(
                    "The activations stay in float, as the nodes that round them would take too "
                    "much of so small a file. For speed, convert with "
                    f"{Option('activations', INT8)}."
                )
                return Activations(), sizes
            sizes = rounding
        self._tell(chosen, error)
        return chosen, sizes

    def for_budget(
        self, frontier: Frontier
    ) -> tuple[Callable[[Plan], Plan], Callable[[Plan], None]]:
        """The call that gives any plan its activations, and the one that tells the user of them.

        The search scores each attempt, which checks them too.
        """
        if not self._search.has_choices:
            return lambda plan: plan, lambda plan: None

        def predicted(plan: Plan) -> float:
            return max(sum(frontier.errors_of(plan).values()), sys.float_info.min)

        curve = frontier.curve()
        middle = frontier.smallest(curve[len(curve) // 2][1])
        correction = self._weight_error(middle) / predicted(middle)

        def choose(plan: Plan) -> tuple[Activations, float]:
            error = max(correction * predicted(plan), sys.float_info.min)
            return self._search.predicted(error), error

        return lambda plan: choose(plan)[0].given_to(plan), lambda plan: self._tell(*choose(plan))

    def _weight_error(self, plan: Plan) -> float:
        """Measured after a quick fit, since the curvature can overstate it many times."""
        model: QuantizedModel = self.job.converted(plan).to(self.calibrator.feeder.device)
        self.calibrator.calibrate_quickly(model, self.run)
        return max(self._search.distance_of(model), sys.float_info.min)

    def _tell(self, chosen: Activations, weight_error: float) -> None:
        if text := chosen.described(weight_error):
            self.run.listener.note(text)
