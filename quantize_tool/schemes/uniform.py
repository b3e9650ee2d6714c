"""Weights on evenly spaced levels: the scheme of each width that has no other, and `coded`."""

import math

import torch
from torch import Tensor

from quantize_tool.schemes.weights import SMALLEST_SCALE, WeightQuantizer
from quantize_tool.support.errors import InputError

#: Ranges to try, as shares of a row's largest magnitude.
_CLIPS = torch.logspace(-0.8, 0, 17).tolist()


def least_squares_step(weight: Tensor, top: int) -> Tensor:
    """For each row, as `[rows, 1]`, the step whose levels -top..top lie closest to its weights."""
    widest = (weight.abs().amax(1, keepdim=True) / top).clamp(min=SMALLEST_SCALE)
    best, least = widest, torch.full_like(widest, torch.inf)
    for clip in _CLIPS:
        step = widest * clip
        rounded = (weight / step).round_().clamp_(-top, top).mul_(step)
        error = rounded.sub_(weight).square_().sum(1, keepdim=True)
        best, least = torch.where(error < least, step, best), torch.minimum(error, least)
    return best


class Uniform(WeightQuantizer):
    """clip(round(w / step)), with each channel's least-squares step kept as its `threshold`."""

    threshold_in_steps = 1

    def __init__(self, encoding: str, channels: int) -> None:
        super().__init__(channels)
        self.encoding = encoding

    def threshold_for(self, weight: Tensor) -> Tensor:
        return least_squares_step(weight, self.codec.top)

    def encode(self, weight: Tensor, threshold: Tensor) -> Tensor:
        return (weight / threshold).round_().clamp_(-self.codec.top, self.codec.top)


class CodedWeights(Uniform):
    """round(w / step), with steps so fine that nothing is clipped. A code costs what it is rare.

    Args:
        channels: The number of rows, each with a step.
        error: How much each weight's rounding may add to the task's distance from the float model.
            The fit takes the steps from it. Until then, or at 0, a row has 255 levels.
    """

    threshold_in_steps = 1

    def __init__(self, channels: int, error: float = 0.0) -> None:
        super().__init__("coded", channels)
        if not isinstance(error, float | int) or not 0 <= error < math.inf:
            raise InputError(f"The error in coded:{error} must be a number, 0 or more.")
        self.error = error

    def threshold_for(self, weight: Tensor) -> Tensor:
        return (weight.abs().amax(1, keepdim=True) / self.codec.top).clamp(min=SMALLEST_SCALE)
