"""A measure of quality, and the measures that several tasks share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

#: From the float model's value: the largest drop that is close, and the smallest that is broken.
Limits = Callable[[float], tuple[float, float]]
#: The rows are dealt into this many groups, and the jackknife leaves out one at a time.
GROUPS = 32


# No lambdas here: under torchrun a score is pickled.
def _limits(close: float, broken: float, are_shares: bool, value: float) -> tuple[float, float]:
    return (close * abs(value), broken * abs(value)) if are_shares else (close, broken)


def _unchanged(statistics: Tensor) -> Tensor:
    return statistics


def points(close: float, broken: float) -> Limits:
    """Fixed drops, in the measure's own unit."""
    return partial(_limits, close, broken, False)


def shares(close: float, broken: float) -> Limits:
    """Drops as shares of the float model's value."""
    return partial(_limits, close, broken, True)


def out_of_100(value: float) -> tuple[float, float]:
    """2 and 15 points, and less for a model that has few points to lose."""
    return min(2, 0.05 * abs(value)), min(15, 0.25 * abs(value))


def mean_of(statistics: Tensor) -> float:
    """The mean of all rows, from each row's (sum, count)."""
    total, count = statistics.sum(0)
    return float(total / count)


def percent(statistics: Tensor) -> float:
    """The share of hits, from each row's (hits, count)."""
    return 100 * mean_of(statistics)


@dataclass(frozen=True)
class Measure:
    """A figure computed from statistics that were gathered row by row.

    Keeping the rows apart lets scoring leave some out, which gives every measure a standard error.
    """

    name: str
    #: From the statistics of any set of rows. NaN where the measure is not defined on them.
    value: Callable[[Tensor], float]
    #: None shows the measure without letting it decide the verdict.
    limits: Limits | None = out_of_100
    unit: str = "%"
    lower_is_better: bool = False
    #: What the float model scores against itself.
    perfect: float = 100.0
    #: True if it counts decisions, so that a few rows cannot tell two good models apart.
    is_coarse: bool = False
    #: Turns the statistics of all rows into those for `value`; None leaves the measure out.
    prepare: Callable[[Tensor], Tensor | None] = _unchanged
    #: Gives each row the scale of all rows, so that a few can be scored without the others.
    for_some_rows: Callable[[Tensor], Tensor] = _unchanged
    #: True if its limits make sense for a single row.
    judges_one_row: bool = False
    #: True if many rows may hold few cases, as of entities or queries. Statistics are (sum, count).
    counts_cases: bool = False

    @property
    def is_share(self) -> bool:
        """Whether it is a percentage of cases, which R² is not."""
        return self.unit == "%" and self.for_some_rows is _unchanged


@dataclass(frozen=True)
class Reading:
    """One measure of one output."""

    output: str
    measure: Measure
    float_model: float
    quantized: float
    #: One standard error of the drop; 0 where too few rows or batches leave it unknown.
    standard_error: float
    against_float: bool
    #: Whether it has a say in the verdict.
    is_graded: bool

    @property
    def drop(self) -> float:
        """How much worse the quantized model is, in the measure's unit. Infinite if it gave NaN."""
        change = self.quantized - self.float_model
        if math.isnan(change):
            return math.inf
        return change if self.measure.lower_is_better else 0.0 - change


def read(output: str, measure: Measure, sides: list[Tensor]) -> Reading | None:
    """A reading from the file's statistics and, on labels, the float model's. None if undefined."""

    def values(rows: Tensor | slice) -> tuple[float, float]:
        found = [measure.value(side[rows]) for side in sides]
        return measure.perfect if len(sides) == 1 else found[1], found[0]

    float_model, quantized = values(slice(None))
    if math.isnan(float_model):
        return None
    groups = min(GROUPS, len(sides[0]))
    dealt = torch.arange(len(sides[0])) % groups
    pairs = [values(dealt != group) for group in range(groups)] if groups > 1 else []
    drops = torch.tensor([a - b for a, b in pairs if math.isfinite(a - b)], dtype=torch.float64)
    error = math.sqrt((len(drops) - 1) * float(drops.var(correction=0))) if len(drops) else 0.0
    if measure.counts_cases:
        # Where no case differs the jackknife gives 0, although the next one might.
        error = max(error, 100 / max(int(sides[-1][:, 1].count_nonzero()), 1))
    graded = measure.limits is not None
    return Reading(output, measure, float_model, quantized, error, len(sides) == 1, graded)


#: For each measure, a tensor with one entry on its first axis for each row. The first one leads.
Statistics = dict[Measure, Tensor]

AGREEMENT = Measure("agreement", percent, points(5, 30), is_coarse=True)


def by_row(x: Tensor) -> Tensor:
    """`x` as [rows, values]."""
    return x.reshape(len(x), -1)


def row_sums(values: Tensor, counted: Tensor | None = None) -> Tensor:
    """Each row's (sum, count) of the values that count."""
    counted = torch.ones_like(values, dtype=torch.bool) if counted is None else counted
    sums = by_row(values.where(counted, 0)).sum(1), by_row(counted.expand_as(values)).sum(1)
    return torch.stack([part.cpu().double() for part in sums], 1)


def case_sums(figures: Iterable[float | None]) -> Tensor:
    """Each case's (figure, 1), or zeros where it has none."""
    sums = [(0, 0) if figure is None else (figure, 1) for figure in figures]
    return torch.tensor(sums, dtype=torch.float64)


def row_means(values: Tensor, counted: Tensor | None = None) -> Tensor:
    sums = row_sums(values, counted)
    return sums[:, 0] / sums[:, 1].clamp(min=1)


def is_near_chance(reading: Reading, chance: float | None) -> bool:
    return chance is not None and reading.float_model < chance + 0.15 * (100 - chance)
