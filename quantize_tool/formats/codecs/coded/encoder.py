"""Choose the tuples and the buckets that make a short stream."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantize_tool.formats.codecs.codec import Bytes, Codes
from quantize_tool.formats.codecs.coded.stream import (
    LONGEST_TUPLE,
    WIDEST,
    Stream,
    Tier,
    bucket_starts,
    write_fields,
)

Counts = NDArray[np.intp]
_Choice = TypeVar("_Choice")
_Whole = TypeVar("_Whole", np.uint8, np.uint16)

_LENGTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, LONGEST_TUPLE)
_MOST_TUPLES = 1 << 14
_WIDEST_HEAD = 6
#: What a tuple of codes is charged beyond its entropy: the buckets' loss, and a little for the
#: time and memory that each takes to decode.
_TUPLE_BITS = 0.15


class _Tuples(NamedTuple):
    """Symbols as rows of a table, which has the commonest tuple first."""

    table: Bytes
    counts: Counts
    rows: NDArray[np.uint16]

    def buckets(self, widths: Bytes) -> Bytes:
        numbers = np.arange(len(widths), dtype=np.uint8)
        return numbers.repeat(1 << widths.astype(np.intp)).take(self.rows)

    def tier(self, widths: Bytes) -> Tier:
        buckets = self.buckets(widths)
        places = (self.rows - bucket_starts(widths).take(buckets)).astype(np.uint8)
        return Tier(widths, self.table, write_fields(places, widths.take(buckets)))


def encode(codes: Codes) -> Stream:
    """The stream of a flat array of codes."""
    symbols = codes.view(np.uint8) if codes.size else np.zeros(1, np.uint8)
    of_codes = _best_tuples(symbols, 4, _estimate)[1]
    choices = []
    for place_bits, widths in _promising_cuts(of_codes.counts):
        bits, found = _best_tuples(of_codes.buckets(widths), 4.5, _with_heads)
        choices.append((bits + place_bits + 8 * len(widths), widths, *found))
    _, widths, of_buckets, upper_widths, width = min(choices, key=lambda choice: choice[0])
    heads = of_buckets.buckets(upper_widths)
    whole_groups = _padded(of_codes.rows, of_buckets.table.shape[1])
    tiers = of_buckets.tier(upper_widths), of_codes._replace(rows=whole_groups).tier(widths)
    run = write_fields(heads, np.full(len(heads), width, np.uint8))
    return Stream(codes.size, len(heads), width, run, *tiers)


def _best_tuples(
    symbols: Bytes, least_bits: float, rate: Callable[[_Tuples], tuple[float, _Choice]]
) -> tuple[float, _Choice]:
    """Lengthen or shorten tuples of about `least_bits` of entropy while `rate` gives fewer bits."""
    counts = np.bincount(symbols)
    alphabet = np.flatnonzero(counts)
    digits = (np.cumsum(counts > 0) - 1).astype(np.uint8).take(symbols)
    entropy = _entropy(counts[alphabet]) / len(symbols)
    start = max(sum(n * entropy <= least_bits and n * n <= len(symbols) for n in _LENGTHS) - 1, 0)
    best: tuple[float, _Choice] | None = None
    for lengths in (_LENGTHS[start:], _LENGTHS[:start][::-1]):
        gains = 0
        for length in lengths:
            tuples = _count_tuples(digits, alphabet.astype(np.uint8), length)
            rated = rate(tuples) if tuples else None
            if rated and (best is None or rated[0] < best[0]):
                best, gains = rated, gains + 1
            elif best or length >= _LENGTHS[start]:
                break
        if gains > 1:
            break
    assert best  # Single symbols always fit a table.
    return best


def _count_tuples(digits: Bytes, alphabet: Bytes, length: int) -> _Tuples | None:
    """None if there are too many for a table. Nothing as long as the input is sorted."""
    grid = _padded(digits, length).reshape(-1, length)
    keys, span = np.zeros(len(grid), np.intp), 1
    for column in grid.T:
        if span * len(alphabet) > max(len(keys), _MOST_TUPLES):
            numbers = np.cumsum(np.bincount(keys) > 0)
            keys, span = (numbers - 1).take(keys), int(numbers[-1])
            if span > _MOST_TUPLES:
                return None
        keys *= len(alphabet)
        keys += column
        span *= len(alphabet)
    counts = np.bincount(keys)
    present = np.flatnonzero(counts)
    if len(present) > _MOST_TUPLES:
        return None
    present = present[np.argsort(-counts[present], kind="stable")]
    ranks, examples = np.zeros(len(counts), np.uint16), np.zeros(len(present), np.intp)
    ranks[present] = np.arange(len(present))
    rows = ranks.take(keys)
    examples[rows] = np.arange(len(rows))
    return _Tuples(alphabet[grid[examples]], counts[present], rows)


def _estimate(tuples: _Tuples) -> tuple[float, _Tuples]:
    return _entropy(tuples.counts) + 8 * tuples.table.size + _TUPLE_BITS * len(tuples.rows), tuples


def _with_heads(tuples: _Tuples) -> tuple[float, tuple[_Tuples, Bytes, int]]:
    """The bits of a tier whose bucket numbers have a fixed width, and its widths and that one."""
    choices = []
    for count, (bits, cut) in enumerate(_cuts(tuples.counts, False, 1 << _WIDEST_HEAD), 1):
        width = max(count - 1, 1).bit_length()
        choices.append((bits + width * len(tuples.rows) + 8 * count, width, cut))
    bits, width, cut = min(choices, key=lambda choice: choice[0])
    return bits + 8 * tuples.table.size, (tuples, cut(), width)


def _promising_cuts(counts: Counts) -> Iterator[tuple[int, Bytes]]:
    """Some ways to cut the table of codes, as the bits of their places and their widths.

    More buckets fit the counts better, and make the next tier's table longer.
    """
    fewest = -(-len(counts) >> WIDEST)
    cuts = list(_cuts(counts, True, fewest + 24))
    bits = np.array([bits for bits, _ in cuts])
    pairs = np.arange(1, len(cuts) + 1) ** 2
    for best in sorted({int(np.argmin(bits + price * pairs)) for price in (16, 128)}):
        widths = cuts[best][1]()
        yield int(np.add.reduceat(counts, bucket_starts(widths)) @ widths), widths


def _cuts(
    counts: Counts, with_entropy: bool, most: int
) -> Iterator[tuple[float, Callable[[], Bytes]]]:
    """For 1, 2, ... `most` buckets: the fewest bits of places, and a call that gives the widths.

    `with_entropy` counts the entropy of the bucket numbers too. Too few buckets take infinite bits.
    """
    size, widths = len(counts), np.arange(WIDEST + 1)[:, None]
    before = np.concatenate([[0], np.cumsum(counts)])
    ends = np.minimum(np.arange(size + 1) + (1 << widths), size)
    held = before[ends] - before
    own = held * (widths + with_entropy * np.log2(before[-1] / np.maximum(held, 1)))
    #: By the number of buckets, the least bits for the tuples from each one on.
    least = [np.append(np.full(size, np.inf), 0)]

    def trace(count: int) -> Bytes:
        found, start = [], 0
        while start < size:
            count -= 1
            found.append(int(np.argmin(own[:, start] + least[count][ends[:, start]])))
            start += 1 << found[-1]
        return np.array(found, np.uint8)

    for count in range(1, min(most, size) + 1):
        least.append((own + least[-1].take(ends)).min(0))
        yield float(least[-1][0]), partial(trace, count)


def _entropy(counts: Counts) -> float:
    """In bits, of all the items counted."""
    return float((counts * np.log2(counts.sum() / counts)).sum())


def _padded(values: NDArray[_Whole], unit: int) -> NDArray[_Whole]:
    missing = -len(values) % unit
    return np.concatenate([values, values[-1:].repeat(missing)]) if missing else values
