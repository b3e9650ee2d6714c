"""Which patterns of error across pixels, tokens or channels matter to the model's result.

Pooling averages away an error that changes sign from pixel to pixel, and passes one that is the
same everywhere; a class token can matter more than all the others. The gradients at a layer's
output show this, as a covariance along each axis.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

#: Along a longer axis, all positions count alike.
_LONGEST_AXIS = 600
#: Every pattern of error counts at least this much, where the mean is 1.
_FLOOR = 0.1
_MOST_CHANNELS, _CHANNEL_DAMPING = 3072, 0.05


class ErrorWeights:
    """The covariance of one layer's gradients along each axis but the batch."""

    def __init__(self, with_channels: bool = False) -> None:
        self._with_channels, self._vectors = with_channels, 0
        self._channels = torch.zeros(())
        #: By axis: the sums of products, and how many gradients are in each.
        self._sums: dict[int, Tensor] = {}
        self._roots: dict[tuple[int, int], Tensor] = {}

    def add(self, gradient: Tensor) -> None:
        """Count a gradient of shape `[rows, *positions, channels]`. Each row counts alike."""
        axes = range(1, gradient.ndim - 1)
        gradient = gradient.float().nan_to_num(0, 0, 0)
        if self._with_channels and gradient.shape[-1] <= _MOST_CHANNELS:
            vectors = gradient.flatten(0, -2)
            vectors = F.normalize(vectors[vectors.any(1)], eps=1e-30)
            self._channels = self._channels + vectors.T @ vectors
            self._vectors += len(vectors)
        gradient = F.normalize(gradient.flatten(1), eps=1e-30).view(gradient.shape)
        for axis in (axis for axis in axes if 1 < gradient.shape[axis] <= _LONGEST_AXIS):
            along = gradient.movedim(axis, 1).flatten(2)
            # Padding has no gradient, but a row that reaches further has passed it.
            reached = along.ne(0).any(2).flip(1).cummax(1).values.flip(1).float()
            reached[:, : along.shape[1] * bool((reached == reached[:1]).all())] = 1
            sums = torch.stack([(along @ along.mT).sum(0), reached.T @ reached]).cpu()
            earlier = self._sums.get(axis, torch.zeros_like(sums))
            size = max(sums.shape[1], earlier.shape[1])
            self._sums[axis] = _resized(sums, size) + _resized(earlier, size)

    def root(self, axis: int, size: int) -> Tensor | None:
        """The covariance's square root for an axis of this size; None if nothing is known."""
        if axis not in self._sums or size > _LONGEST_AXIS:
            return None
        if (axis, size) not in self._roots:
            products, counts = _resized(self._sums[axis], size)
            covariance = products / counts.clamp(min=1)
            unseen = counts.diagonal() == 0
            covariance.diagonal()[unseen] = covariance.diagonal()[~unseen].median()
            values, vectors = torch.linalg.eigh(covariance.nan_to_num().double())
            values = values.clamp(min=0) / values.mean().clamp(min=1e-30) + _FLOOR
            self._roots[axis, size] = ((vectors * values.sqrt()) @ vectors.T).float()
        return self._roots[axis, size]

    def channels(self) -> Tensor | None:
        """The covariance of the channels, positive definite; None if too little is known."""
        if not self._vectors or self._vectors < len(self._channels):
            return None
        covariance = self._channels / self._channels.diagonal().mean()
        damping = _CHANNEL_DAMPING + len(covariance) / self._vectors / 2
        covariance.diagonal().mul_(1 + damping / 2).add_(damping / 2)
        return covariance

    def independent(self, axis: int, size: int) -> float:
        """How many equally weighted positions would give as much evidence."""
        root = self.root(axis, size)
        return (
            size if root is None else float(root.square().sum() ** 2 / (root @ root).square().sum())
        )


def _resized(sums: Tensor, size: int) -> Tensor:
    return F.pad(sums, (0, size - sums.shape[1]) * 2)
