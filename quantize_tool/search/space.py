"""The plans among which a size or a budget chooses: errors of coded layers, or fixed widths."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from quantize_tool.capture.site import Site
from quantize_tool.fitting.calibrator import Calibrator
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan
from quantize_tool.run.run import Run
from quantize_tool.schemes.presets import FLOAT
from quantize_tool.search import bits
from quantize_tool.search.frontier import Frontier
from quantize_tool.search.width_errors import width_frontier
from quantize_tool.search.widths import Options, layer_bytes, width_options


@dataclass(frozen=True)
class SearchSpace(ABC):
    sites: Mapping[str, Site]
    start: Plan
    #: What the smallest plan does to a layer.
    at_least: ClassVar[str]

    @abstractmethod
    def smallest(self) -> Plan:
        """It is known without any measurement."""

    def settle_smallest(self, model: QuantizedModel) -> None:  # noqa: B027
        """`Frontier.settle` for that plan."""

    @abstractmethod
    def measure(self, calibrator: Calibrator, run: Run) -> Frontier: ...


@dataclass(frozen=True)
class Widths(SearchSpace):
    #: What is shown beside a layer whose scheme the search has changed.
    reason: str
    only_wider: bool = False
    at_least = "binary"

    @property
    def _options(self) -> Options:
        return width_options(self.sites, self.start, self.reason, only_wider=self.only_wider)

    def smallest(self) -> Plan:
        return {
            name: min(configs, key=lambda config: layer_bytes(self.sites[name], config))
            for name, configs in self._options.items()
        }

    def measure(self, calibrator: Calibrator, run: Run) -> Frontier:
        return width_frontier(calibrator, self._options, run)


def free_for_bits(plan: Plan) -> list[str]:
    """The layers whose error a search sets. A recipe's coded layers stay coded, at that error."""
    return [name for name, c in plan.items() if c.error or not (c.scheme == FLOAT or c.pinned)]


@dataclass(frozen=True)
class Bits(SearchSpace):
    #: For layers that several files hold, how many.
    copies: Mapping[str, int] = field(default_factory=dict)
    at_least = "all but empty"

    @property
    def free(self) -> list[str]:
        return free_for_bits(self.start)

    def smallest(self) -> Plan:
        plan = bits.at_error(self.start, self.free, bits.COARSEST)
        return {n: c if c is self.start[n] else replace(c, reason="") for n, c in plan.items()}

    def settle_smallest(self, model: QuantizedModel) -> None:
        bits.settle_coarsest(model, self.free)

    def measure(self, calibrator: Calibrator, run: Run) -> Frontier:
        plan = self.smallest()
        return bits.BitFrontier(calibrator.bit_fit(plan, run), plan, self.free, self.copies)
