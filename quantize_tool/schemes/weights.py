"""Weight quantizers. Each sees its weight as a matrix with one output channel per row."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.codecs.codec import Codec
from quantize_tool.schemes.estimators import hard_sign

#: The scale of an all-zero channel: positive, so that its logarithm is finite.
SMALLEST_SCALE = 1e-12


class FrozenWeight(NamedTuple):
    """int8 codes `[rows, length]`, and each row's factor for codes above and below zero."""

    codes: Tensor
    positive_scale: Tensor
    negative_scale: Tensor


class _ScaleCodes(torch.autograd.Function):
    """scale * codes. The latent weight gets g, and the scale the sum of g * codes."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(codes, scale)
        return codes * scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
        codes, scale = ctx.saved_tensors
        if not ctx.needs_input_grad[2]:
            return gradient, None, None
        return gradient, None, (gradient * codes).sum_to_size(scale.shape)


class WeightQuantizer(nn.Module):
    """Codes from a threshold, times a learned scale. Subclass it to define a scheme.

    `fit` stores what the formulas `threshold_for` and `scale_for` give, and training goes on from
    there. With `tracking` set they are applied anew on each call, as training from scratch needs.

    Args:
        channels: The number of rows, each with a threshold and a scale.

    Example:
        >>> class Sparse(qt.WeightQuantizer):
        ...     def threshold_for(self, weight):
        ...         return weight.abs().mean(1, keepdim=True)
        >>> quantizer, weight = Sparse(1), torch.tensor([[0.5, -3.0, 1.0, 5.0]])
        >>> quantizer.fit(weight)
        >>> quantizer.codes(weight).int().tolist()
        [[0, -1, 0, 1]]
    """

    #: The name of the codec that stores its codes.
    encoding: str = "ternary"
    #: False for one scale for the whole layer.
    per_channel: ClassVar[bool] = True
    #: Where the codes are simply the nearest levels, the threshold in steps: the fit then chooses
    #: them freely. None where the scheme's own rule is the point.
    threshold_in_steps: float | None = None
    threshold: Tensor

    def __init_subclass__(cls) -> None:
        # A subclass may have another rule than its parent, so it does not inherit this.
        cls.threshold_in_steps = vars(cls).get("threshold_in_steps")

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.tracking = False
        self.log_scale = nn.Parameter(torch.zeros(channels if self.per_channel else 1, 1))
        self.register_buffer("threshold", torch.zeros(channels, 1))

    @property
    def codec(self) -> Codec:
        return CODECS[self.encoding]

    @property
    def has_two_scales(self) -> bool:
        positive, negative = self.scales()
        return positive is not negative

    def threshold_for(self, weight: Tensor) -> Tensor:
        """What `encode` compares with: a number, or one per row as `[rows, 1]`."""
        return weight.new_zeros(())

    def encode(self, weight: Tensor, threshold: Tensor) -> Tensor:
        """Whole-numbered codes that the encoding allows, in the weight's shape and type."""
        return weight.abs().gt_(threshold).mul_(weight.sign())

    def scale_for(self, weight: Tensor, codes: Tensor) -> Tensor:
        """The least-squares scale; for ternary codes, the mean magnitude of the weights kept."""
        shape = self.log_scale.shape
        return (weight * codes).sum_to_size(shape) / codes.square().sum_to_size(shape).clamp(min=1)

    @torch.no_grad()
    def fit(self, weight: Tensor) -> None:
        self.threshold.copy_(self.threshold_for(weight))
        self.fit_scale(weight, self.encode(weight, self.threshold))

    @torch.no_grad()
    def fit_scale(self, weight: Tensor, codes: Tensor) -> None:
        self.log_scale.copy_(self.scale_for(weight, codes).clamp(min=SMALLEST_SCALE).log())

    @torch.no_grad()
    def set_step(self, step: Tensor, below: float = 1.0) -> None:
        """Space the levels by `step`. With two scales, those under zero are `below` times it."""
        assert self.threshold_in_steps is not None
        self.log_scale.copy_(step.log())
        self.threshold.copy_(step * self.threshold_in_steps)

    @torch.no_grad()
    def stop_tracking(self, weight: Tensor) -> None:
        """Store what tracking gives for this weight."""
        self.fit(weight)
        self.tracking = False

    def scales(self) -> tuple[Tensor, Tensor]:
        """The stored factors for codes above and below zero; each broadcasts to `[rows, 1]`."""
        scale = self.log_scale.exp()
        return scale, scale

    def codes(self, weight: Tensor) -> Tensor:
        weight = weight.detach()
        return self.encode(weight, self.threshold_for(weight) if self.tracking else self.threshold)

    def _current_scales(self, weight: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        if not self.tracking:
            return self.scales()
        scale = self.scale_for(weight.detach(), codes)
        return scale, scale

    def forward(self, weight: Tensor) -> Tensor:
        codes = self.codes(weight)
        quantized: Tensor = _ScaleCodes.apply(weight, codes, self._current_scales(weight, codes)[0])
        return quantized

    @torch.no_grad()
    def freeze(self, weight: Tensor) -> FrozenWeight:
        codes = self.codes(weight)
        positive, negative = self._current_scales(weight, codes)
        rows = (len(weight), 1)
        return FrozenWeight(
            codes.to(torch.int8), positive.expand(rows)[:, 0], negative.expand(rows)[:, 0]
        )


def mean_magnitude(weight: Tensor) -> Tensor:
    return weight.abs().mean(1, keepdim=True)


class TWN(WeightQuantizer):
    """Zero up to 0.7 * mean|w| of each channel, else the mean magnitude (Li et al., 2016)."""

    threshold_in_steps = 0.5

    def threshold_for(self, weight: Tensor) -> Tensor:
        return 0.7 * mean_magnitude(weight)


class BitNet(WeightQuantizer):
    """s * clip(round(w / s), -1, 1), with s = mean|w| of the layer (Ma et al., 2024)."""

    per_channel = False
    threshold_in_steps = 0.5

    def threshold_for(self, weight: Tensor) -> Tensor:
        return weight.abs().mean() / 2

    def scale_for(self, weight: Tensor, codes: Tensor) -> Tensor:
        return weight.abs().mean().reshape(1, 1)


class Binary(WeightQuantizer):
    """mean|w| * sign(w) for each channel, where sign(0) = +1 (Rastegari et al., 2016)."""

    encoding = "binary"
    threshold_in_steps = 0

    def encode(self, weight: Tensor, threshold: Tensor) -> Tensor:
        return hard_sign(weight)


class Int8Weights(WeightQuantizer):
    """255 levels across each channel's range, for the layers kept out of a scheme."""

    encoding = "int8"
    #: The largest code. A convolution on bytes has a smaller one, which int8 kernels run faster.
    top = 127

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.tracking = True
        self.log_scale.requires_grad_(False)

    def threshold_for(self, weight: Tensor) -> Tensor:
        return (weight.abs().amax(1, keepdim=True) / self.top).clamp(min=SMALLEST_SCALE)

    def encode(self, weight: Tensor, threshold: Tensor) -> Tensor:
        return (weight / threshold).round_().clamp_(-self.top, self.top)

    def scale_for(self, weight: Tensor, codes: Tensor) -> Tensor:
        return self.threshold_for(weight)

    def stop_tracking(self, weight: Tensor) -> None:
        """Do nothing, since the range always follows the weights."""
