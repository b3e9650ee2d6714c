"""Tell pruned weights, which fitting and tuning keep at zero."""

from torch import Tensor

#: Training leaves next to no weight at exactly zero, so this many were put there.
_LEAST_SHARE = 0.01


def pruned_mask(weight: Tensor) -> Tensor | None:
    """True for each pruned weight; None if the layer is not pruned, or is all zeros."""
    zeros = weight.numel() - int(weight.count_nonzero())
    return weight == 0 if _LEAST_SHARE * weight.numel() <= zeros < weight.numel() else None
