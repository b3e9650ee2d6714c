"""Trained ternary quantization (Zhu et al., 2017)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.schemes.weights import SMALLEST_SCALE, WeightQuantizer, mean_magnitude
from quantize_tool.support.errors import InputError


class TwoScales(torch.autograd.Function):
    """gain * (+Wp, 0, -Wn) for codes (+1, 0, -1).

    The latent weight gets Wp * g, g and Wn * g in the three regions. Wp gets the sum of gain * g
    over its region and Wn *minus* that sum over its own; the paper misprints that sign.
    """

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, codes: Tensor, positive: Tensor, negative: Tensor, gain: Tensor
    ) -> Tensor:
        above, below = codes.clamp(min=0), codes.clamp(max=0)
        ctx.save_for_backward(above, below, positive, negative, gain)
        return torch.addcmul(above * (gain * positive), below, gain * negative)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        above, below, positive, negative, gain = ctx.saved_tensors
        upper, lower = gradient * above, gradient * below  # `below` carries the minus sign
        upper_sum, lower_sum = upper.sum(1, keepdim=True), lower.sum(1, keepdim=True)
        return (
            torch.addcmul(gradient, upper, positive - 1).addcmul_(lower, 1 - negative),
            None,
            (upper_sum * gain).sum(),
            (lower_sum * gain).sum(),
            upper_sum * positive + lower_sum * negative,
        )


class TTQ(WeightQuantizer):
    """Two learned scales for the layer, times a learned gain for each channel.

    Weights up to 0.7 * mean|w| of their channel are zero. The paper's two rules are options, and
    come without the gain: `threshold` (t * max|w| of the layer) and `zeros` (a fixed share).
    """

    threshold_in_steps: float | None = 0.5

    def __init__(
        self, channels: int, threshold: float | None = None, zeros: float | None = None
    ) -> None:
        super().__init__(channels)
        if threshold is not None and zeros is not None:
            raise InputError("TTQ takes either `threshold` or `zeros`. Give one of them.")
        for name, share in {"threshold": threshold, "zeros": zeros}.items():
            if share is not None and not (isinstance(share, int | float) and 0 <= share < 1):
                raise InputError(f"TTQ's `{name}` must be at least 0 and below 1, not {share}.")
        self.share_of_peak, self.share_of_zeros = threshold, zeros
        self.has_gain = threshold is None and zeros is None
        if not self.has_gain:
            self.threshold_in_steps = None
        self.log_scale.requires_grad_(self.has_gain)
        self.log_positive = nn.Parameter(torch.zeros(()))
        self.log_negative = nn.Parameter(torch.zeros(()))

    def threshold_for(self, weight: Tensor) -> Tensor:
        if self.share_of_peak is not None:
            return self.share_of_peak * weight.abs().max()
        if self.share_of_zeros is not None:
            count = round(self.share_of_zeros * weight.numel())
            return weight.abs().flatten().kthvalue(count).values if count else weight.new_zeros(())
        return 0.7 * mean_magnitude(weight)

    @torch.no_grad()
    def fit_scale(self, weight: Tensor, codes: Tensor) -> None:
        """Start each scale at the mean magnitude of its region."""
        if self.has_gain:
            super().fit_scale(weight, codes)
        relative = weight.abs().div_(self.log_scale.exp())
        for log_scale, region in ((self.log_positive, codes > 0), (self.log_negative, codes < 0)):
            region = region if region.any() else codes != 0
            mean = (relative * region).sum() / region.sum() if region.any() else torch.ones(())
            log_scale.copy_(mean.clamp(min=SMALLEST_SCALE).log())

    @torch.no_grad()
    def set_step(self, step: Tensor, below: float = 1.0) -> None:
        super().set_step(step)
        self.log_positive.zero_()
        self.log_negative.fill_(math.log(below))

    @torch.no_grad()
    def stop_tracking(self, weight: Tensor) -> None:
        self.threshold.copy_(self.threshold_for(weight))
        self.tracking = False

    def scales(self) -> tuple[Tensor, Tensor]:
        gain = self.log_scale.exp()
        return gain * self.log_positive.exp(), gain * self.log_negative.exp()

    def _current_scales(self, weight: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        return self.scales()

    def forward(self, weight: Tensor) -> Tensor:
        learned = self.log_positive.exp(), self.log_negative.exp(), self.log_scale.exp()
        quantized: Tensor = TwoScales.apply(weight, self.codes(weight), *learned)
        return quantized
