"""The losses that several tasks share."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from quantize_tool.support.batches import IGNORED_LABEL
from quantize_tool.tasks import fisher

#: Logits handled at once. A batch of a language model has hundreds of millions.
_CHUNK = 1 << 22
#: Stands in for minus infinity, which would make a divergence NaN.
LOWEST_LOGIT = -1e4

#: Softens both models' class scores when one learns from the other.
TEMPERATURE = 2.0


def squared_error(found: Tensor, expected: Tensor) -> Tensor:
    """The mean squared error."""
    sampled = fisher.stand_in(fisher.SquaredError, found)
    return F.mse_loss(found, expected) if sampled is None else sampled.mean()


def relative_error(found: Tensor, expected: Tensor) -> Tensor:
    """The mean squared error over the variance, so that no output's unit matters."""
    found, expected = found.float(), expected.float()
    if not expected.isfinite().all():
        found, expected = found[expected.isfinite()], expected[expected.isfinite()]
    if not expected.numel():
        return found.sum()
    variance = expected.var(correction=0) + 1e-3 * expected.square().mean()
    return squared_error(found, expected) / torch.clamp(variance, min=1e-12)


def masked_mean(values: Tensor, counted: Tensor | None) -> Tensor:
    """The mean of the values that count; 0 if none does."""
    if counted is None:
        return values.mean()
    return values.where(counted, 0).sum() / counted.expand_as(values).sum().clamp(min=1)


def divergences(logits: Tensor, expected: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(expected ‖ logits) at each position, times the squared temperature. Classes come last."""
    flat = logits.reshape(-1, logits.shape[-1])
    if (sampled := fisher.stand_in(fisher.Divergence, flat, temperature)) is not None:
        return sampled.reshape(logits.shape[:-1])

    def divergence(found: Tensor, wanted: Tensor) -> Tensor:
        found, wanted = (
            x.float().clamp(min=LOWEST_LOGIT).div_(temperature).log_softmax(1)
            for x in (found, wanted)
        )
        return (wanted.exp() * (wanted - found)).sum(1) * temperature**2

    return _by_position(divergence, logits, expected.reshape(-1, expected.shape[-1]))


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy at each position, and 0 where the target is ignored. Classes come last."""

    def entropy(found: Tensor, wanted: Tensor) -> Tensor:
        return F.cross_entropy(found.float(), wanted, ignore_index=IGNORED_LABEL, reduction="none")

    return _by_position(entropy, logits, targets.flatten())


def binary_divergences(logits: Tensor, expected: Tensor, temperature: float = 1.0) -> Tensor:
    """`divergences` for outputs that are each a yes or a no."""
    return divergences(as_two_classes(logits), as_two_classes(expected), temperature)


def _by_position(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, other: Tensor) -> Tensor:
    """Apply `loss` in chunks, whose intermediate values the backward pass computes again."""
    flat = logits.reshape(-1, logits.shape[-1])
    step = max(1, _CHUNK // flat.shape[1])
    chunks = zip(flat.split(step), other.split(step), strict=True)
    if len(flat) > step and logits.requires_grad:
        parts = [checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks]
    else:
        parts = [loss(*chunk) for chunk in chunks]
    return torch.cat(parts).reshape(logits.shape[:-1])


def log_odds(probabilities: Tensor) -> Tensor:
    """Finite even where a sigmoid has rounded to 0 or 1."""
    return probabilities.logit(1e-6)


def as_two_classes(odds: Tensor) -> Tensor:
    """The logit of a yes as the logits of no and yes, on a new last axis."""
    return torch.stack([torch.zeros_like(odds), odds], -1)
