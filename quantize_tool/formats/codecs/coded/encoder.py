"""Choose the tuples and the buckets that make a short stream."""

from collections.abc import Callable, Iterator, Sequence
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
_Whole = TypeVar("_Whole", np.uint8, np.uint16)

_LENGTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, LONGEST_TUPLE)
_MOST_TUPLES = 1 << 14
_WIDEST_HEAD = 6
#: A tuple of codes is charged this beyond its bits, for the memory and time that it takes to load.
_TUPLE_BITS = 0.04
#: More buckets fit the counts better, and make the next tier's table longer. These are guesses at
#: the bits that it takes for each pair of buckets: the first to search with, the rest to try last.
_PAIR_BITS = (64, 16, 512)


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


class _Heads(NamedTuple):
    """A tier of buckets, whose own bucket numbers have a fixed `width`."""

    bits: float
    tuples: _Tuples
    widths: Bytes
    width: int


class _Layout(NamedTuple):
    """Both tiers of a stream."""

    bits: float
    tuples: _Tuples
    widths: Bytes
    heads: _Heads


_Choice = TypeVar("_Choice", _Heads, _Layout)


def encode(codes: Codes) -> Stream:
    """The stream of a flat array of codes."""
    symbols = codes.view(np.uint8) if codes.size else np.zeros(1, np.uint8)
    best = _best_length(symbols, 4.2, lambda tuples: _layout(tuples, *_cut(tuples, _PAIR_BITS[:1])))
    others = (cut for cut in _cut(best.tuples, _PAIR_BITS[1:]) if len(cut) != len(best.widths))
    best = min([best, *(_layout(best.tuples, cut) for cut in others)], key=lambda x: x.bits)

    _, upper, upper_widths, width = best.heads
    heads = upper.buckets(upper_widths)
    in_whole_groups = best.tuples._replace(rows=_padded(best.tuples.rows, upper.table.shape[1]))
    tiers = upper.tier(upper_widths), in_whole_groups.tier(best.widths)
    run = write_fields(heads, np.full(len(heads), width, np.uint8))
    return Stream(codes.size, len(heads), width, run, *tiers)


def _layout(tuples: _Tuples, widths: Bytes) -> _Layout:
    heads = _best_length(tuples.buckets(widths), 6, _with_heads)
    places = int(np.add.reduceat(tuples.counts, bucket_starts(widths)) @ widths)
    own = places + 8 * (tuples.table.size + len(widths)) + _TUPLE_BITS * len(tuples.rows)
    return _Layout(own + heads.bits, tuples, widths, heads)


def _best_length(symbols: Bytes, bits: float, rate: Callable[[_Tuples], _Choice]) -> _Choice:
    """Start from tuples of up to `bits` of entropy, and shorten or lengthen them while it pays."""
    counts = np.bincount(symbols)
    alphabet = np.flatnonzero(counts)
    digits = (np.cumsum(counts > 0) - 1).astype(np.uint8).take(symbols)
    entropy = _entropy(counts[alphabet]) / len(symbols)
    start = max(sum(n * entropy <= bits and n * n <= len(symbols) for n in _LENGTHS), 1)
    best: _Choice | None = None
    for lengths in (_LENGTHS[:start][::-1], _LENGTHS[start:]):
        for length in lengths:
            tuples = _count_tuples(digits, alphabet.astype(np.uint8), length)
            rated = rate(tuples) if tuples else None
            if rated and (best is None or rated.bits < best.bits):
                best = rated
            elif best and not length == 4 < start:  # Threes suit the rows of a 3x3 window.
                break
        if best and best.tuples.table.shape[1] < _LENGTHS[start - 1]:
            break
    assert best  # Single symbols always fit a table.
    return best


def _count_tuples(digits: Bytes, alphabet: Bytes, length: int) -> _Tuples | None:
    """None if there are too many for a table. Nothing as long as the input is sorted."""
    grid = _padded(digits, length).reshape(-1, length)
    keys, span = np.zeros(len(grid), np.int32), 1
    for column in grid.T:
        if span * len(alphabet) > np.clip(len(keys), _MOST_TUPLES, 1 << 22):
            numbers = np.cumsum(np.bincount(keys) > 0, dtype=np.int32)
            keys, span = (numbers - 1).take(keys), int(numbers[-1])
            if span > _MOST_TUPLES:
                return None
        keys *= len(alphabet)
        keys += column
        span *= len(alphabet)
    counts = np.bincount(index := keys.astype(np.intp))
    present = np.flatnonzero(counts)
    if len(present) > _MOST_TUPLES:
        return None
    present = present[np.argsort(-counts[present], kind="stable")]
    ranks, examples = np.zeros(len(counts), np.uint16), np.zeros(len(counts), np.int32)
    ranks[present], examples[index] = np.arange(len(present)), np.arange(len(grid), dtype=np.int32)
    return _Tuples(alphabet[grid[examples[present]]], counts[present], ranks.take(index))


def _with_heads(tuples: _Tuples) -> _Heads:
    best = _Heads(np.inf, tuples, np.zeros(0, np.uint8), 0)
    for count, (places, cut) in enumerate(_cuts(tuples.counts, False, 1 << _WIDEST_HEAD), 1):
        width = max(count - 1, 1).bit_length()
        if count in (1 << width, len(tuples.counts)) and places < np.inf:
            bits = places + width * len(tuples.rows) + 8 * (count + tuples.table.size)
            if bits >= best.bits:
                break
            best = _Heads(bits, tuples, cut(), width)
    return best


def _cut(tuples: _Tuples, pair_bits: Sequence[int]) -> list[Bytes]:
    """The widths of the buckets of codes, for each guess that gives others."""
    fewest = -(-len(tuples.counts) >> WIDEST)
    cuts = list(_cuts(tuples.counts, True, fewest + 16))
    bits, pairs = np.array([bits for bits, _ in cuts]), np.arange(1, len(cuts) + 1) ** 2
    return [cuts[n][1]() for n in sorted({int(np.argmin(bits + x * pairs)) for x in pair_bits})]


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
