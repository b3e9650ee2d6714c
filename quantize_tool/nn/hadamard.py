"""An elementwise layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Hadamard(nn.Module):
    """x * weight + bias, both of `shape`, which broadcasts against the last axes of x.

    The weight's gradient is g * x, summed over the batch. The layer starts as the identity.

    Args:
        shape: That of the weight and the bias.
        bias: Whether to add one.

    Example:
        >>> torch.equal(qt.nn.Hadamard(16)(x), x)
        True
    """

    def __init__(self, shape: int | Sequence[int], bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        product = x * self.weight
        return product if self.bias is None else product + self.bias

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, bias={self.bias is not None}"
