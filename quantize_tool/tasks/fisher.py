"""Noise whose covariance is the Fisher matrix of a distance between two models' outputs.

Where the outputs are equal, a distance and its gradient are zero, and only its curvature says what
an error would cost. Inside `sampling`, the losses that distances are made of send back a random
vector with that curvature as its covariance, in place of their gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_LOSSES: ContextVar[list[Tensor] | None] = ContextVar("losses", default=None)
#: Logits for which noise is drawn at once.
_CHUNK = 1 << 22


@contextmanager
def sampling() -> Iterator[list[Tensor]]:
    """Yields a list that grows with the losses that take part."""
    losses: list[Tensor] = []
    token = _LOSSES.set(losses)
    try:
        yield losses
    finally:
        _LOSSES.reset(token)


def stand_in(loss: type[torch.autograd.Function], *operands: Any) -> Tensor | None:
    """One of the losses below, inside `sampling`; None outside."""
    if (losses := _LOSSES.get()) is None:
        return None
    losses.append(loss.apply(*operands))
    return losses[-1]


class SquaredError(torch.autograd.Function):
    """Each value's squared error against itself."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return torch.zeros_like(values)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> Tensor:
        return (2 * weights).sqrt() * torch.randn_like(weights)


class Divergence(torch.autograd.Function):
    """Each row's divergence from itself, whose curvature is diag(p) - p pᵀ."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.temperature = temperature
        return logits.new_zeros(len(logits), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        (logits,) = ctx.saved_tensors
        result, step = torch.zeros_like(logits), max(1, _CHUNK // logits.shape[1])
        for rows in weights.nonzero()[:, 0].split(step):
            chances = (logits[rows].float() / ctx.temperature).softmax(1)
            noise = torch.randn_like(chances).mul_(chances.sqrt())
            noise.addcmul_(chances, noise.sum(1, keepdim=True), value=-1)
            result[rows] = noise.mul_(weights[rows, None].sqrt()).to(result.dtype)
        return result, None
