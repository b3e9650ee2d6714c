"""Estimate, from one fit, the smallest size whose verdict would be `close`."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

#: Coarse codes lose more than the curvature foresees: twice as much at this many bits a weight,
#: and at most so many times as much.
_BITS_TO_DOUBLE, _MOST_UNFORESEEN = 1.35, 2.5
#: Times the error of this fit, beyond which it says too little.
_FURTHEST = 300
#: A drop below this share of its limit is mostly luck.
_LEAST_EXCESS = 0.1


def smallest_close_size(
    excesses: Mapping[float, float], curve: Sequence[tuple[int, float]], size: int, weights: int
) -> int | None:
    """The scores say how much error would be close, and the curvature at what size it falls.

    Args:
        excesses: The worst drop over its limit, by the factor on the file's squared error.
        curve: (bytes, predicted error) from the smallest size on.
        size: The file's bytes.
        weights: How many it holds.
    """
    curve = [(length, error) for length, error in curve if error > 0]
    room = _room(excesses)
    if len(curve) < 2 or not 1 / _FURTHEST < room < _FURTHEST:
        return None
    sizes, errors = np.array(curve).T
    unforeseen = np.minimum(1 + (_BITS_TO_DOUBLE * weights / (8 * sizes)) ** 3, _MOST_UNFORESEEN)
    logarithms = np.minimum.accumulate(np.log(errors * unforeseen))
    allowed = np.interp(size, sizes, logarithms) + math.log(room)
    if allowed < logarithms[-1]:
        return None
    return int(np.interp(-allowed, -logarithms, sizes))


def _room(excesses: Mapping[float, float]) -> float:
    """The factor at which the excess passes 1, looking outwards from the file's own error."""
    is_close = excesses[1] <= 1
    factors = sorted((k for k in excesses if k != 1 and (k > 1) == is_close), reverse=not is_close)
    near, near_excess = 1.0, max(excesses[1], _LEAST_EXCESS)
    for far in factors:
        far_excess = max(excesses[far], _LEAST_EXCESS)
        if (far_excess <= 1) != is_close:
            share = math.log(near_excess) / math.log(near_excess / min(far_excess, _FURTHEST))
            return float(near * (far / near) ** share)
        near, near_excess = far, far_excess
    # Beyond what was scored, the drop is taken to grow with the error.
    return near / near_excess
