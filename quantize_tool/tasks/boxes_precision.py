"""Mean average precision of boxes, as pycocotools computes it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantize_tool.tasks.boxes import CLASS, IS_IGNORED, SCORE, UNMATCHED, match

#: An image's best boxes that are scored, in all and of one class.
MOST_BOXES, _MOST_OF_A_CLASS = 300, 100
_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
_RECALLS = np.linspace(0, 1, 101)
#: A line of an image's record. Classes count from 1 here, so that zeros are padding. `_RIGHT` and
#: `_WRONG` have a bit for each threshold. The last two count the wanted boxes of one class.
_FOUND_CLASS, _FOUND_SCORE, _RIGHT, _WRONG, _WANTED_CLASS, _WANTED_COUNT = range(6)


def record_of(found: Tensor, wanted: Tensor) -> Tensor:
    """All that the measure needs of one image, in one size. `found` is sorted by falling score."""
    ranks = (found[:, CLASS, None] == found[:, CLASS]).tril().sum(1)
    found = found[ranks <= _MOST_OF_A_CLASS]
    taken, counts = match(found, wanted, _THRESHOLDS), wanted[:, IS_IGNORED] == 0
    is_right = np.isin(taken, np.flatnonzero(counts.numpy()))
    bits = 1 << np.arange(len(_THRESHOLDS))
    record = torch.zeros(MOST_BOXES, 6)
    lines = record[: len(found)]
    lines[:, _FOUND_CLASS], lines[:, _FOUND_SCORE] = found[:, CLASS] + 1, found[:, SCORE]
    lines[:, _RIGHT] = torch.from_numpy(bits @ is_right)
    lines[:, _WRONG] = torch.from_numpy(bits @ (taken == UNMATCHED))
    classes, totals = wanted[counts, CLASS].unique(return_counts=True)
    lines = record[: len(classes)]
    lines[:, _WANTED_CLASS], lines[:, _WANTED_COUNT] = classes + 1, totals
    return record


def mean_average_precision(records: Tensor) -> float:
    """Out of 100, over the thresholds from 0.5 to 0.95 and the classes that are wanted."""
    return _mean_over(records, range(len(_THRESHOLDS)))


def precision_at_half(records: Tensor) -> float:
    """The same at the threshold 0.5 alone."""
    return _mean_over(records, [0])


def _mean_over(records: Tensor, levels: Sequence[int]) -> float:
    lines = records.flatten(0, 1).numpy()
    counted = lines[lines[:, _WANTED_CLASS] > 0]
    totals = np.bincount(counted[:, _WANTED_CLASS].astype(int), counted[:, _WANTED_COUNT])
    lines = lines[lines[:, _FOUND_CLASS] > 0]
    lines = lines[np.lexsort((-lines[:, _FOUND_SCORE], lines[:, _FOUND_CLASS]))]
    starts = np.searchsorted(lines[:, _FOUND_CLASS], np.arange(len(totals) + 1))
    found = [
        _average_precision(lines[starts[number] : starts[number + 1]], totals[number], level)
        for number in np.flatnonzero(totals)
        for level in levels
    ]
    return 100 * sum(found) / len(found) if found else math.nan


def _average_precision(lines: NDArray[np.float32], wanted: float, level: int) -> float:
    """The mean, over 101 recalls, of the best precision at that recall or a higher one."""
    right, wrong = ((lines[:, bits].astype(int) >> level & 1).cumsum() for bits in (_RIGHT, _WRONG))
    precisions = np.append(right / np.maximum(right + wrong, 1), 0)
    best = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(best[np.searchsorted(right / wanted, _RECALLS)].mean())
