"""The values that a layer's codes can take, in units of each row's step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantize_tool.formats.codecs.codec import Codec
from quantize_tool.schemes.estimators import hard_sign
from quantize_tool.schemes.uniform import least_squares_step


@dataclass(frozen=True)
class CodeGrid:
    """A codec's levels, with the step left open."""

    codec: Codec
    #: False for one step for the whole layer.
    per_row: bool = True
    #: The magnitude of the level below zero, which TTQ sets apart from the one above.
    below: float = 1.0

    @property
    def top(self) -> int:
        return self.codec.top

    @property
    def has_zero(self) -> bool:
        return 0 in self.codec.levels

    def nearest(self, values: Tensor) -> Tensor:
        """The level closest to each value, both in steps."""
        if not self.has_zero:
            return hard_sign(values)
        if self.below != 1:
            return (values > 0.5).to(values.dtype) - (values < -self.below / 2) * self.below
        return values.round().clamp_(-self.top, self.top)

    def plain_step(self, rows: Tensor) -> Tensor:
        """The step with the least error in the weights themselves: `[rows, 1]`, or `[1, 1]`."""
        rows = rows if self.per_row else rows.reshape(1, -1)
        if self.has_zero:
            return least_squares_step(rows, self.top)
        return rows.abs().mean(1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny ** 0.5)
