"""What held-out rows say about the labels, the teacher and augmentation."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from quantize_tool.fitting.augmenting import is_image, mirrored
from quantize_tool.support.batches import FeedBatch

#: The student's loss on the labels, over the teacher's, at which the teacher is dropped.
_OUTGROWN = 0.8
#: A model that was trained on mirrored images does hardly worse on them.
_MIRROR_TOLERANCE = 1.25


@torch.no_grad()
def mean_loss(loss: Callable[[FeedBatch], Tensor], batches: Iterable[FeedBatch]) -> float:
    sums = [(float(loss(batch)) * len(batch), len(batch)) for batch in batches]
    return sum(total for total, _ in sums) / sum(rows for _, rows in sums)


def teacher_share(student_loss: float, teacher_loss: float) -> float:
    """1 while the teacher fits unseen labels as well as the student does, falling to 0."""
    ratio = student_loss / max(teacher_loss, 1e-30)
    return min(max((ratio - _OUTGROWN) / (1 - _OUTGROWN), 0.0), 1.0)


def mirrors_keep_labels(
    teacher_loss: Callable[[FeedBatch], Tensor], plain_loss: float, batches: Sequence[FeedBatch]
) -> bool:
    """True for photographs with one label each, and not for digits, text or spectrograms."""
    first = batches[0]
    if not any(map(is_image, first.feed.values())) or first.labels is None or first.labels.ndim > 2:
        return False
    return mean_loss(teacher_loss, map(mirrored, batches)) <= _MIRROR_TOLERANCE * plain_loss + 0.02
