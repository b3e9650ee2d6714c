"""Boxes as tensors, and the matching of those found with those wanted.

A box is a row of six numbers: its left, top, right and bottom in pixels of the model's input, its
class, and a last one. That is the score of a box that was found. Among labels it is 1 for a region
to ignore, such as a crowd. Images are padded to one count with boxes of a negative class.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CORNERS, CLASS, SCORE, IS_IGNORED = slice(0, 4), 4, 5, 5
#: From this score a box counts as found, as in the pipeline of transformers.
CONFIDENT = 0.5
#: From this intersection over union two boxes of one class show the same thing.
SAME_THING = 0.5
UNMATCHED = -1


def padded(images: Sequence[Tensor]) -> Tensor:
    """Each image's boxes as one tensor of [images, boxes, 6]."""
    return torch.nn.utils.rnn.pad_sequence(list(images), batch_first=True, padding_value=-1)


def real(boxes: Tensor) -> Tensor:
    """One image's boxes without the padding."""
    return boxes[boxes[:, CLASS] >= 0]


def confident(found: Tensor) -> Tensor:
    return found[found[:, SCORE] >= CONFIDENT]


def as_labels(found: Tensor) -> Tensor:
    """The confident boxes, as the labels that another model should find."""
    labels = confident(found).clone()
    labels[:, IS_IGNORED] = 0
    return labels


def areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:4] - boxes[:, :2]).prod(1)


def overlaps(found: Tensor, wanted: Tensor) -> Tensor:
    """[found, wanted]: intersection over union, or the share of the box in an ignored region."""
    found, wanted = found.double(), wanted.double()
    starts = torch.maximum(found[:, None, :2], wanted[:, :2])
    ends = torch.minimum(found[:, None, 2:4], wanted[:, 2:4])
    shared, own = (ends - starts).clamp(min=0).prod(2), areas(found)[:, None]
    union = torch.where(wanted[:, IS_IGNORED] > 0, own, own + areas(wanted) - shared)
    return (shared / union).nan_to_num(0)


def match(found: Tensor, wanted: Tensor, thresholds: Sequence[float]) -> NDArray[np.int64]:
    """[thresholds, found]: the number of the wanted box that each one takes, by COCO's rules.

    `found` is sorted by falling score. Each takes the free box of its class that it overlaps most,
    or failing that an ignored region, which any number may take.
    """
    is_same_class = found[:, CLASS, None] == wanted[:, CLASS]
    table = (overlaps(found, wanted) * is_same_class).numpy()
    is_ignored, least = wanted[:, IS_IGNORED].numpy() > 0, np.array(thresholds)[:, None]
    taken = np.full((len(least), len(found)), UNMATCHED)
    is_free = np.ones((len(least), len(wanted)), bool)
    for number in np.flatnonzero((table >= least.min()).any(1)):
        merits = (table[number] + ~is_ignored) * (is_free & (table[number] >= least))
        best = len(wanted) - 1 - merits[:, ::-1].argmax(1)  # Of equals, pycocotools takes the last.
        (levels,) = np.nonzero(merits.any(1))
        taken[levels, number] = best[levels]
        is_free[levels, best[levels]] = is_ignored[best[levels]]
    return taken


def are_found(found: Tensor, wanted: Tensor) -> Tensor:
    """For each wanted box, whether a confident one shows the same thing."""
    (taken,) = match(confident(found), wanted, [SAME_THING])
    return torch.isin(torch.arange(len(wanted)), torch.from_numpy(taken))
