"""Estimate, from one fit, the smallest size whose verdict would be `close`."""

import math
from collections.abc import Sequence

import numpy as np

from quantize_tool.report.verdict import Judgement
from quantize_tool.tasks.measures import Reading
from quantize_tool.tasks.scoring import Score

#: Times the error of this fit, beyond which its drop says too little.
_FURTHEST = 300


def smallest_close_size(
    score: Score, judgement: Judgement, curve: Sequence[tuple[int, float]], size: int
) -> int | None:
    """The curvature gives the error at each size, and the score what this size's error costs.

    `curve` has (bytes, predicted error) from the smallest size on. None where it cannot tell.
    """
    curve = [(length, error) for length, error in curve if error > 0]
    if len(curve) < 2 or judgement.reading is None or judgement.verdict == "unmeasured":
        return None
    # As in the verdict, all but the deciding reading get the benefit of the doubt.
    others = [(r, r.drop - r.standard_error) for r in score.readings if r.is_graded]
    drop = max(judgement.reading.drop, _least_visible(judgement.reading, score.rows))
    room = min(_room(reading, drop) for reading, drop in [(judgement.reading, drop), *others])
    if not 1 / _FURTHEST < room < _FURTHEST:
        return None
    sizes, errors = np.array(curve).T
    logarithms = np.minimum.accumulate(np.log(errors))
    allowed = np.interp(size, sizes, logarithms) + math.log(room)
    if allowed < logarithms[-1]:
        return None
    return int(np.interp(-allowed, -logarithms, sizes))


def _least_visible(reading: Reading, rows: int) -> float:
    """A drop below this may be luck."""
    return max(reading.standard_error, 100 / rows if reading.measure.is_coarse else 0)


def _room(reading: Reading, drop: float) -> float:
    """By what factor the squared error may grow until the reading is only just close."""
    measure = reading.measure
    if measure.limits is None or drop <= 0:
        return math.inf
    limit = measure.limits(reading.float_model)[0]
    if reading.against_float and measure.unit == " dB":
        return float(10 ** ((limit - drop) / 10))
    # A decision flips when its margin is below the error itself. On labels, flips that help and
    # flips that harm cancel to the first order.
    counts_flips = reading.against_float and (measure.is_coarse or measure.is_share)
    return float((limit / drop) ** (2 if counts_flips else 1))
