"""Score the longest rows on their own, and look for a few rows that are far worse than the rest."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantize_tool.support.batches import PADDING_MASK, FeedBatch
from quantize_tool.tasks.measures import GROUPS, Measure, Reading, by_row, percent, points, read
from quantize_tool.tasks.parts import Part, chance_of_excess, chance_of_share
from quantize_tool.tasks.task import ROWS

#: A reading, with the statistics of each row: the file's, and on labels also the float model's.
RowReading = tuple[Reading, list[Tensor]]

#: A narrower row of floats is taken for a table's, whose zeros are no padding.
_SHORTEST_SIGNAL = 256
#: However alike the rows' drops are, each row can make luck only this much less likely.
_LUCK_OF_A_ROW = 0.25
_GROSS_SHARE = 0.005
_WITHOUT_GROSS_ERROR = Measure(
    "share of rows without a gross error", percent, points(100 * _GROSS_SHARE, 30)
)
#: Where labels speak for the file, an error is gross only at this many times the median's.
_TIMES_THE_MEDIAN = 20
_MOST_SINGLE_ROWS = 4096
_FEWEST_IN_A_HALF = 5


def row_sizes(batch: FeedBatch) -> Tensor:
    """Each row's tokens, or else the values of its largest input, without the padding."""
    masks = [x for name, x in batch.feed.items() if name.endswith(PADDING_MASK)]
    masks = [x for x in masks if x.ndim == 2 and len(x) == len(batch)]
    if masks:
        return torch.stack([(x != 0).sum(1) for x in masks]).sum(0).cpu()
    x = max(batch.feed.values(), key=Tensor.numel)
    is_line = x.ndim == 2 and (not x.is_floating_point() or x.shape[1] >= _SHORTEST_SIGNAL)
    if not (is_line or x.ndim == 3) or len(x) != len(batch):
        return torch.full((len(batch),), x.numel() // len(batch))
    sizes = torch.ones(len(x), dtype=torch.int64)
    for axis in range(1, x.ndim):
        is_used = (x != 0).movedim(axis, 1).reshape(len(x), x.shape[axis], -1).any(2).cpu()
        sizes *= is_used.flip(1).cummax(1).values.sum(1)
    return sizes


def _longest(sizes: Tensor) -> list[Tensor]:
    """The longer half of the rows, the longest quarter and so on, as a fault may start anywhere."""
    ordered = sizes.sort(descending=True).values
    ranks = [len(sizes) >> halvings for halvings in range(1, len(sizes).bit_length())]
    starts = {max(int(ordered[rank - 1]), int(ordered[-1]) + 1) for rank in ranks}
    return [sizes >= start for start in sorted(starts) if start <= ordered[0]]


def long_rows(
    readings: Sequence[RowReading], sizes: Tensor, names: tuple[str, str] = ROWS
) -> Iterator[Part]:
    """For each reading, the group of long rows whose drop luck explains least."""
    groups = _longest(sizes)
    tried = len(groups) * len(readings)
    for whole, sides in readings:
        sides = [whole.measure.for_some_rows(side) for side in sides]
        # A row with nothing to find is no evidence.
        has_cases = by_row(torch.cat(sides, 1)).any(1)
        found = (
            _of_group(whole, [side[rows & has_cases] for side in sides], tried, names)
            for rows in groups
        )
        suspects = [part for part in found if part and part.luck < 1]
        yield from sorted(suspects, key=lambda part: part.luck)[:1]


def _of_group(
    whole: Reading, sides: list[Tensor], tried: int, names: tuple[str, str]
) -> Part | None:
    measure, count = whole.measure, len(sides[0])
    if not count or not measure.limits or not (reading := read(whole.output, measure, sides)):
        return None
    close, broken = measure.limits(reading.float_model)
    if not whole.is_graded:
        # Another measure speaks for the file at large, so these rows must be far worse than all.
        close, broken = (limit + 2 * max(whole.drop, 0) for limit in (close, broken))
    if not close < reading.drop < math.inf:
        return None
    chance = chance_of_excess(reading.drop - close, reading.standard_error, min(count, GROUPS))
    if measure.is_share:
        by_count = chance_of_share(reading.drop / 100, close / 100, count) if count > 1 else 1
        # Against the float model no row gains, so that the count alone is sound.
        is_plain = reading.against_float and measure.value is percent
        luck = tried * (by_count if is_plain else max(chance, by_count))
    else:
        luck = tried * max(chance, _LUCK_OF_A_ROW**count)
        if reading.drop > broken and (reading.against_float or count > 1):
            luck = min(luck, 0.5)  # Too large to pass over, although the rows cannot prove it.
    name = f"the {count:,} longest {names[1]}" if count > 1 else f"the longest {names[0]}"
    measure = replace(measure, name=f"{measure.name} on {name}", limits=points(close, broken))
    return Part(replace(reading, measure=measure, is_graded=True), luck, "")


def by_length(found: RowReading, sizes: Tensor, names: tuple[str, str] = ROWS) -> list[Reading]:
    """The reading on the shorter and on the longer half of the rows, if their sizes differ."""
    whole, sides = found
    is_long, readings = sizes > sizes.median(), []
    for rows, word in ((~is_long, "shortest"), (is_long, "longest")):
        parts = [whole.measure.for_some_rows(side)[rows] for side in sides]
        if (count := int(rows.sum())) < _FEWEST_IN_A_HALF:
            return []
        if reading := read(whole.output, whole.measure, parts):
            name = f"{whole.measure.name} on the {count:,} {word} {names[1]}"
            readings.append(replace(reading, measure=replace(whole.measure, name=name)))
    return readings


def gross_errors(readings: Sequence[RowReading]) -> Iterator[Part]:
    """Rows that alone would be broken: a rare kind of text, say, or the peaks of a regression."""
    readings = [found for found in readings if found[0].measure.judges_one_row]
    for whole, (side,) in readings:
        measure = whole.measure
        assert measure.limits is not None
        rows = measure.for_some_rows(side)[:: -(-len(side) // _MOST_SINGLE_ROWS)]
        drops = [measure.perfect - measure.value(row) for row in rows.split(1)]
        limit = measure.limits(whole.float_model)[1]
        if not whole.is_graded:
            limit = max(limit, _TIMES_THE_MEDIAN * statistics.median(drops))
        gross = sum(drop > limit for drop in drops)
        luck = len(readings) * chance_of_share(gross / len(rows), _GROSS_SHARE, len(rows))
        if luck < 1:
            kept = 100 * (1 - gross / len(rows))
            reading = Reading(whole.output, _WITHOUT_GROSS_ERROR, 100, kept, 0, True, True)
            basis = f"By {measure.name}, {gross:,} of {len(rows):,} would be broken on their own."
            yield Part(reading, luck, basis)
