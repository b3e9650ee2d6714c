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
#: Photographs give 0.001, and Fashion-MNIST, whose shoes all point one way, 0.1.
_MOST_LEAN = 0.02


@torch.no_grad()
def mean_loss(loss: Callable[[FeedBatch], Tensor], batches: Iterable[FeedBatch]) -> float:
    sums = [(float(loss(batch)) * len(batch), len(batch)) for batch in batches]
    return sum(total for total, _ in sums) / sum(rows for _, rows in sums)


def teacher_share(student_loss: float, teacher_loss: float) -> float:
    """1 while the teacher fits unseen labels as well as the student does, falling to 0."""
    ratio = student_loss / max(teacher_loss, 1e-30)
    return min(max((ratio - _OUTGROWN) / (1 - _OUTGROWN), 0.0), 1.0)


def _lean(images: Tensor) -> float:
    """The share of the images' difference from their mirror images that all have in common."""
    gaps = (images - images.flip(-1)).float()
    common = gaps.mean(0).square().sum() / gaps.square().mean(0).sum().clamp(min=1e-30)
    return float(common) - 1 / len(images)  # What chance gives.


def mirrors_help(
    teacher_loss: Callable[[FeedBatch], Tensor], plain_loss: float, batches: Sequence[FeedBatch]
) -> bool:
    """True for photographs with one label each, and not for digits, text or spectrograms.

    Images that face one way are left so: a narrow model has no capacity to spare for the other.
    """
    first = batches[0]
    name = next((name for name, x in first.feed.items() if is_image(x)), None)
    if name is None or first.labels is None or first.labels.ndim > 2:
        return False
    alike = [b.feed[name] for b in batches if b.feed[name].shape[1:] == first.feed[name].shape[1:]]
    if _lean(torch.cat(alike)) > _MOST_LEAN:
        return False
    return mean_loss(teacher_loss, map(mirrored, batches)) <= _MIRROR_TOLERANCE * plain_loss + 0.02
