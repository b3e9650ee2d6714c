"""Find each input's batch axis: the first, or the second where the sequence comes first."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

from torch import Tensor

from quantize_tool.capture.dynamic import Forward, outputs_match
from quantize_tool.capture.refusals import place_of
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
    """Batch axes to try. An input may have the leader's size by chance, so also none for it."""
    rows = feed[leader].shape[axis]
    options = {
        name: [*(a for a in (axis, 1 - axis) if a < x.ndim and x.shape[a] == rows), None]
        for name, x in feed.items()
    }
    options[leader] = [axis]
    for choice in itertools.islice(itertools.product(*options.values()), _MOST_GUESSES):
        yield {name: a for name, a in zip(options, choice, strict=True) if a is not None}


def _grown_axis(two: Tensor, three: Tensor) -> int | None:
    grown = [axis for axis in range(min(two.ndim, three.ndim)) if two.size(axis) < three.size(axis)]
    return grown[0] if len(grown) == 1 else None


def _repeats_first_row(two: Tensor, three: Tensor) -> bool:
    axis = _grown_axis(two, three)
    return axis is not None and outputs_match([resize(two, axis, three.size(axis))], [three])


def _with_one_more_row(feed: Feed, axes: BatchAxes, run: Forward) -> list[tuple[Tensor, Tensor]]:
    """Each output for two rows, and for those two followed by the first again."""
    pair = with_rows(feed, axes, TRACED_ROWS)
    return list(zip(run(pair), run(with_rows(pair, axes, TRACED_ROWS + 1)), strict=True))


def _takes_one_row(feed: Feed, axes: BatchAxes, run: Forward) -> bool:
    with contextlib.suppress(Exception):
        run(with_rows(feed, axes, 1))
        return True
    return False


def find_batch_axes(feed: Feed, run: Forward) -> tuple[dict[str, int], list[int | None]]:
    """The axes along which a repeated input row gives a repeated output row, and each output's.

    Where no output shows that, the first axes with which one grows, as with a bag's offsets.
    Where none grows, as with a loss or a graph's edges, the first axes that may have any size.
    """
    leaders = [name for name, x in feed.items() if x.ndim > 1] or list(feed)
    workable, failure = [], None
    for leader, axis in itertools.product(leaders[:2], (0, 1)):
        for axes in _guesses(feed, leader, axis) if axis < feed[leader].ndim else ():
            try:
                results = _with_one_more_row(feed, axes, run)
            except Exception as error:  # The model does not take this guess.
                failure = failure or error
                continue
            workable.append((axes, [_grown_axis(*pair) for pair in results]))
            if any(_repeats_first_row(*pair) for pair in results):
                return workable[-1]
    if workable:
        workable.sort(key=lambda found: 0 not in found[1] or 1 in found[0].values())
        return next((w for w in workable if _takes_one_row(feed, w[0], run)), workable[0])
    raise InputError(
        f"The model runs only at the example's batch size{place_of(failure)}. Put the batch on the "
        "first or second axis of its inputs, and take its size from x.shape instead of writing it "
        "into forward. Save an exported program with a dynamic batch."
    ) from failure


def axes_for_rows(rows: Feed, run: Forward) -> dict[str, int]:
    """For inputs with their rows on the first axis, the axis where the model wants those."""
    options = [(0, 1) if x.ndim > 1 else (0,) for x in rows.values()]
    for choice in itertools.islice(itertools.product(*options), _MOST_GUESSES):
        axes = dict(zip(rows, choice, strict=True))
        feed = {name: x.movedim(0, axes[name]).contiguous() for name, x in rows.items()}
        with contextlib.suppress(Exception):  # The model does not take this guess.
            if any(_repeats_first_row(*pair) for pair in _with_one_more_row(feed, axes, run)):
                return axes
    return dict.fromkeys(rows, 0)
