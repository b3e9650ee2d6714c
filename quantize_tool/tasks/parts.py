"""A part of the rows that is judged on its own, and how far luck can explain its drop.

Among a thousand classes some look lost by chance. Each part therefore gets a bound on the chance of
its drop if it were within its limit, times the number of parts that were tried (Bonferroni).
"""

import math
from dataclasses import dataclass

from quantize_tool.tasks.measures import Reading

#: The most luck at which a drop counts as shown.
SHOWN = 0.05


@dataclass(frozen=True)
class Part:
    """A class, a size of object or a set of rows, whose drop is beyond its limit."""

    reading: Reading
    #: How many parts would be expected to look this bad by chance, at most.
    luck: float
    #: A sentence on what the reading rests on.
    basis: str


@dataclass(frozen=True)
class Parts:
    #: Those whose `luck` is under 1.
    suspects: tuple[Part, ...] = ()
    #: A sentence on the classes that occur too seldom for their loss to show.
    too_few: str = ""
    has_one_class: bool = False
    #: Where the main output's loss falls, whether or not it is beyond a limit.
    breakdown: tuple[Reading, ...] = ()


def chance_of_share(share: float, limit: float, count: float) -> float:
    """Chernoff's bound on the chance that `count` rows lose `share`, where all lose `limit`."""
    if not 0 < limit < min(share, 1):
        return 1
    share = min(share, 1 - 1e-12)
    divergence = share * math.log(share / limit) + (1 - share) * math.log((1 - share) / (1 - limit))
    return math.exp(-count * divergence)


def chance_of_excess(excess: float, error: float, groups: int) -> float:
    """A bound on the tail of Student's t, for a standard error that comes from these groups."""
    if groups < 2 or excess <= 0:
        return 1
    return float((1 + (excess / max(error, 1e-12)) ** 2 / (groups - 1)) ** ((1 - groups) / 2))
