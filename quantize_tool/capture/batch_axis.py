"""Find each input's batch axis: the first, or the second where the sequence comes first."""

import itertools
from collections.abc import Iterator, Mapping

from torch import Tensor

from quantize_tool.capture.dynamic import Forward, outputs_match
from quantize_tool.capture.signature import Feed, resize
from quantize_tool.support.errors import InputError

#: By input name. An input without a batch, such as a causal mask, is absent.
BatchAxes = Mapping[str, int]
#: The batch size at which graphs are traced, since export fixes an axis of size 1.
TRACED_ROWS = 2
_MOST_GUESSES = 32


def with_rows(feed: Feed, axes: BatchAxes, rows: int) -> Feed:
    return feed | {name: resize(feed[name], axis, rows) for name, axis in axes.items()}


def _guesses(feed: Feed, leader: str, axis: int) -> Iterator[dict[str, int]]:
    """Another input's axis may have the leader's size by chance, so each is also tried without."""
    rows = feed[leader].shape[axis]
    options = {
        name: [*(a for a in (axis, 1 - axis) if a < x.ndim and x.shape[a] == rows), None]
        for name, x in feed.items()
    }
    options[leader] = [axis]
    for choice in itertools.islice(itertools.product(*options.values()), _MOST_GUESSES):
        yield {name: a for name, a in zip(options, choice, strict=True) if a is not None}


def _repeats_first_row(two: Tensor, three: Tensor) -> bool:
    grown = [axis for axis in range(min(two.ndim, three.ndim)) if two.size(axis) < three.size(axis)]
    return len(grown) == 1 and outputs_match([resize(two, grown[0], three.size(grown[0]))], [three])


def find_batch_axes(feed: Feed, run: Forward) -> dict[str, int]:
    """The axes along which a repeated input row gives a repeated output row.

    Where no output shows that, as with a loss, the first axes that the model lets change.
    """
    leaders = [name for name, x in feed.items() if x.ndim > 1] or list(feed)
    workable: list[dict[str, int]] = []
    for leader, axis in itertools.product(leaders[:2], (0, 1)):
        for axes in _guesses(feed, leader, axis) if axis < feed[leader].ndim else ():
            pair = with_rows(feed, axes, 2)
            try:
                results = run(pair), run(with_rows(pair, axes, 3))
            except Exception:  # The model does not take this guess.
                continue
            if any(map(_repeats_first_row, *results)):
                return axes
            workable.append(axes)
    if workable:
        return workable[0]
    raise InputError(
        "The model runs only at the example's batch size. Put the batch on the first or second "
        "axis of its inputs, and take its size from x.shape instead of writing it into forward. "
        "Save an exported program with a dynamic batch."
    )
