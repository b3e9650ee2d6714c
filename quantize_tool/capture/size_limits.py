"""The sizes for which a graph computes what its model does.

Where every condition of the trace holds, it does. Elsewhere the two are run and compared.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from quantize_tool.capture.conditions import Axis, Condition
from quantize_tool.capture.dynamic import Forward, FreeSize, outputs_match
from quantize_tool.capture.signature import Feed

#: Of an axis, and of an input's values. Conditions that only fail beyond are those on overflow.
_LONGEST, _MOST_VALUES = 1 << 22, 1 << 26
#: The same for a run, which could otherwise exhaust memory.
_LONGEST_RUN, _MOST_VALUES_RUN = 4097, 1 << 22
#: So many sizes are tried one by one, from 1 and on each side of the example's.
_DENSE = 512
_Result = Literal["same", "different", "model fails", "graph fails"]


@dataclass(frozen=True)
class SizeLimit:
    """The sizes that some free axes take."""

    axes: tuple[Axis, ...]
    lowest: int = 1
    highest: int | None = None
    #: Whether they must all have one size.
    are_tied: bool = False

    def allows(self, feed: Feed) -> bool:
        sizes = {feed[name].shape[axis] for name, axis in self.axes}
        is_within = self.lowest <= min(sizes) and max(sizes) <= (self.highest or max(sizes))
        return is_within and not (self.are_tied and len(sizes) > 1)

    def within(self, lowest: int, highest: int | None, example: int) -> "SizeLimit":
        """Narrowed to a range, or to the example's size if that lies outside the range."""
        if not lowest <= example <= (highest or example):
            lowest = highest = example
        highest = min(filter(None, (highest, self.highest)), default=None)
        return replace(self, lowest=max(lowest, self.lowest), highest=highest)

    def __str__(self) -> str:
        rules = ["equal"] * self.are_tied + [f"at least {self.lowest}"] * (self.lowest > 1)
        rules += [f"at most {self.highest}"] * (self.highest is not None)
        return f"{name_axes(self.axes)} must be {' and '.join(rules)}"


def name_axes(axes: Sequence[Axis]) -> str:
    return " and ".join(f"axis {axis} of {name}" for name, axis in axes)


@dataclass
class SizeFinding:
    limit: SizeLimit
    #: The conditions that the limit stems from.
    causes: list[Condition] = field(default_factory=list)
    #: A size at which the graph was seen to be wrong.
    wrong_at: int | None = None
    #: Sizes at which the graph is right although a condition is broken.
    telling: list[int] = field(default_factory=list)

    @property
    def is_limited(self) -> bool:
        return self.limit != SizeLimit(self.limit.axes)


class _Sweep:
    """Some axes at other sizes, with the rest as in the example."""

    def __init__(self, size: FreeSize, feed: Feed, original: Forward, captured: Forward) -> None:
        self.size, self._feed, self._runs = size, feed, (original, captured)
        self._results: dict[int, _Result] = {}

    def _values_at(self, size: int) -> float:
        names = [name for name, _ in self.size.axes]
        growth = size / self.size.example
        return max(self._feed[name].numel() * growth ** names.count(name) for name in names)

    def can_run(self, size: int) -> bool:
        most = _MOST_VALUES_RUN * (4 if self.size.is_batch else 1)
        is_small = size <= _LONGEST_RUN and self._values_at(size) <= most
        return is_small or size <= 2 * self.size.example

    def result(self, size: int) -> _Result:
        if size not in self._results:
            self._results[size] = self._compare(self.size.resized(self._feed, size))
        return self._results[size]

    def _compare(self, feed: Feed) -> _Result:
        original, captured = self._runs
        try:
            expected = original(feed)
        except Exception:  # The model itself does not take this size.
            return "model fails"
        try:
            return "same" if outputs_match(expected, captured(feed)) else "different"
        except (RuntimeError, IndexError, ValueError):
            return "graph fails"

    def breaches(self, condition: Condition, way: int) -> tuple[list[int], bool]:
        """Sizes above (1) or below (-1) the example's that break the condition, nearest first.

        Also whether all sizes from the first on do.
        """
        example = self.size.example
        sizes = {*range(1, _DENSE), *range(example - _DENSE, example + _DENSE)}
        sizes |= {example << shift for shift in range(_LONGEST.bit_length())}
        for number in condition.constants:
            sizes |= {number - 1, number, number + 1, (example // number + 1) * number}
        ordered = [
            size
            for size in sorted(sizes)[::way]
            if way * size > way * example and 0 < size <= _LONGEST
            if way < 0 or self._values_at(size) <= _MOST_VALUES or self.can_run(size)
        ]
        found = [size for size in ordered if self.breaks(condition, size)]
        if not found:
            return [], False
        at = ordered.index(found[0])
        gap = range((ordered[at - 1] if at else example) + way, found[0] + way, way)
        first = gap[bisect.bisect(gap, False, key=lambda size: self.breaks(condition, size))]
        return list(dict.fromkeys([first, *found])), len(found) == len(ordered) - at

    def breaks(self, condition: Condition, size: int) -> bool:
        return not condition.holds(self.size.axes, size)

    def trials(self, condition: Condition, breaches: Sequence[int]) -> list[int]:
        """The sizes to run, also far past a threshold, where a window of attention first shows."""
        example, first = self.size.example, breaches[0]
        if first < example:
            further = [example >> shift for shift in range(1, example.bit_length())]
        else:
            further = [example << shift for shift in range(1, _LONGEST.bit_length())]
        further = [size for size in further if size != first and size in breaches]
        if condition.branch is None:
            sizes = [first, *further[: first > example]]
        else:
            sizes = [first, *further[:4], breaches[-1]]
        return sorted({size for size in sizes if self.can_run(size)})


def find_limit(
    size: FreeSize, conditions: Sequence[Condition], feed: Feed, original: Forward, graph: Forward
) -> SizeFinding:
    conditions = [found for found in conditions if not found.axes.isdisjoint(size.axes)]
    sweep, finding = _Sweep(size, feed, original, graph), SizeFinding(SizeLimit(size.axes))
    lowest, highest = (_edge(sweep, conditions, way, finding) for way in (-1, 1))
    finding.limit = SizeLimit(size.axes, lowest or 1, highest)
    comparing = [c for c in conditions if c.branch is not None and len(c.axes & {*size.axes}) > 1]
    for axis in () if size.is_batch else size.axes:
        alone = _Sweep(replace(size, axes=(axis,)), feed, original, graph)
        for condition in comparing:
            if _differs(alone, condition, finding.limit.lowest, highest or _LONGEST):
                finding.limit = replace(finding.limit, are_tied=True)
                finding.causes.append(condition)
                return finding
    return finding


def _differs(sweep: _Sweep, condition: Condition, lowest: int, highest: int) -> bool:
    sides = (sweep.breaches(condition, way)[0] for way in (-1, 1))
    sizes = (size for side in sides if side for size in sweep.trials(condition, side))
    # An axis of size 1 is broadcast against the others.
    return any(sweep.result(n) == "different" for n in sizes if max(lowest, 2) <= n <= highest)


def _edge(
    sweep: _Sweep, conditions: Sequence[Condition], way: int, finding: SizeFinding
) -> int | None:
    """The furthest size on one side of the example's up to which the graph is right."""
    example = sweep.size.example
    broken = [(c, *found) for c in conditions if (found := sweep.breaches(c, way))[0]]
    trials = {size for c, breaches, _ in broken for size in sweep.trials(c, breaches)}
    edges: list[tuple[int, Condition | None]] = []
    for size in sorted(trials | {example + 1 if way > 0 else 1})[::way]:
        if sweep.result(size) in ("different", "graph fails"):
            finding.wrong_at = size
            blamed = [(sizes[0] - way, c) for c, sizes, _ in broken if sweep.breaks(c, size)]
            edges += [edge for edge in blamed if edge[1].branch is not None] or blamed
            edges = edges or [(example if way > 0 else 2, None)]
            break
    for condition, breaches, is_endless in broken if way > 0 else ():
        if (edge := _last_checked(sweep, condition, breaches, is_endless)) is not None:
            edges.append((edge, condition))
    nearest = min((size for size, _ in edges), key=lambda size: way * size, default=None)
    telling = [
        size
        for c, breaches, _ in broken
        if not c.is_about_broadcasting
        for size in sweep.trials(c, breaches)[::way][:2]
        if size > 1 and (nearest is None or way * size <= way * nearest)
    ]
    passed = [size for size in sorted(telling)[::way] if sweep.result(size) == "same"]
    finding.telling += passed[-1:]
    finding.causes += [cause for size, cause in edges if cause and size == nearest]
    return nearest


def _last_checked(
    sweep: _Sweep, condition: Condition, breaches: Sequence[int], is_endless: bool
) -> int | None:
    """Where the evidence ends for a condition that large sizes break. None if it is enough."""
    size, is_branch, edge = sweep.size, condition.branch is not None, breaches[0] - 1
    is_alone = condition.axes <= {*size.axes}
    if not sweep.can_run(breaches[0]):
        return edge if is_branch or (is_endless and is_alone and not size.is_batch) else None
    # Rows do not depend on each other, so a batch that is right past a threshold stays so.
    if size.is_batch or not (is_branch and is_endless and is_alone):
        return None
    for trial in sweep.trials(condition, breaches):
        if sweep.result(trial) != "same":
            break
        edge = trial
    return edge
