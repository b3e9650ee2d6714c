"""What a search for a size or a budget needs of a family of plans."""

from abc import ABC, abstractmethod
from typing import ClassVar

from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan


class Frontier(ABC):
    """The best plan for every size. Errors are in the task's distance from the float model."""

    #: The share of an allowance that a plan can be expected to use.
    fills: ClassVar[float]
    #: The quick fits that a budget may take, and how much of their drop a whole run keeps.
    quick_fits: ClassVar[int]
    kept_by_tuning: ClassVar[float]

    @abstractmethod
    def within(self, most: int, least: int = 0) -> Plan:
        """The best plan of at most `most` bytes, and of `least` or more if there is one."""

    @abstractmethod
    def smallest(self, error: float) -> Plan:
        """The smallest plan with at most this error, or else the one with the least."""

    @abstractmethod
    def bytes_of(self, plan: Plan) -> int:
        """Those of the file that depend on the plan."""

    @abstractmethod
    def errors_of(self, plan: Plan) -> dict[str, float]:
        """By layer. They add up."""

    @abstractmethod
    def curve(self) -> list[tuple[int, float]]:
        """(bytes, error) of some plans that no smaller one beats, from the smallest to the best."""

    def settle(self, model: QuantizedModel) -> None:  # noqa: B027
        """Do as much of the fit as decides the size of the model's file."""
