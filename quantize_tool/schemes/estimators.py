"""Straight-through estimators: a hard value forward, a usable gradient backward.

They are written in the detach form, which unlike an autograd.Function survives graph capture.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from quantize_tool.support.errors import InputError


def _bireal(x: Tensor) -> Tensor:
    inside = x.clamp(-1, 1)
    return inside * (2 - inside.abs())


def _clipped(x: Tensor) -> Tensor:
    return torch.where(x.abs() <= 1, x, 0)


#: Functions whose derivatives are 1, [|x| <= 1] and max(0, 2 - 2|x|) (Liu et al., 2018).
SURROGATES: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "clipped": _clipped,
    "bireal": _bireal,
}


def check_estimator(name: str) -> str:
    if name not in SURROGATES:
        raise InputError(f"Unknown estimator '{name}'. Choose from {', '.join(SURROGATES)}.")
    return name


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


def hard_sign(x: Tensor) -> Tensor:
    """-1 below zero, else +1. `torch.sign` gives 0 at zero, which one bit cannot hold."""
    return 1 - 2 * (x < 0).to(x.dtype)


def sign(x: Tensor, estimator: str = "clipped") -> Tensor:
    return straight_through(hard_sign(x), SURROGATES[estimator](x))


def step(x: Tensor, estimator: str = "clipped") -> Tensor:
    """[x > 0]."""
    return straight_through((x > 0).to(x.dtype), SURROGATES[estimator](x))


def round_through(x: Tensor) -> Tensor:
    """The nearest integer, ties to even, with the identity gradient."""
    return straight_through(x.round(), x)


def check_k(k: float) -> float:
    if not (0 < k < 1 or (k >= 1 and float(k).is_integer())):
        raise InputError(f"k must be a whole count of 1 or more, or a share below 1, not {k}.")
    return k


def top_k(x: Tensor, k: float) -> Tensor:
    """Keep each sample's `k` largest magnitudes, the earliest on ties. The gradient is g * mask.

    A `k` below 1 is a share. A one-dimensional `x` is a single sample.
    """
    samples = x.flatten(1) if x.ndim > 1 else x[None]
    size = int(samples.shape[1])
    count = max(1, round(k * size)) if k < 1 else min(int(k), size)
    magnitude = samples.detach().abs()
    cutoff = magnitude.topk(count, dim=1).values[:, -1:]
    # The order in which topk returns ties differs between runtimes, so count them off instead.
    above, tied = magnitude > cutoff, magnitude == cutoff
    room = count - above.long().sum(1, keepdim=True)
    kept = above | (tied & (tied.long().cumsum(1) <= room))
    return (samples * kept.to(x.dtype)).reshape(x.shape)
