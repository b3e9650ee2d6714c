"""Round a tensor to bytes, as ONNX's QuantizeLinear does."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quantize_tool.formats.levels import INPUT_LEVELS, InputKind
from quantize_tool.schemes import estimators
from quantize_tool.schemes.activations import FrozenInput, InputLayout, InputQuantizer

#: The kind of bytes that stands for each name of activations.
BYTE_KINDS_BY_NAME: dict[str, InputKind] = {"int8": "uint8", "int6": "uint6"}
#: Ranges to try, as shares of the sample's own.
_SHARES = torch.logspace(-1, 0, 25)
#: How many times as much an error counts where a value is cut off. Large values decide more.
_CLIPPING_COST = 4
#: A sample misses the rarest peaks. With this many values, its range is widened by a quarter.
_FEW_VALUES = 1e5
_BINS = 2048
_LEAST_RANGE = 1e-6


@dataclass(frozen=True)
class Bounds:
    """Beyond these a value cannot lie, or gives what the bound itself gives."""

    low: float = -math.inf
    high: float = math.inf


class ByteQuantizer(InputQuantizer):
    """scale * (clip(round(x / scale) + zero_point, 0, top) - zero_point), for a top of 255 or 63.

    The gradient passes within the range.
    """

    scale: Tensor
    zero_point: Tensor

    def __init__(self, layout: InputLayout, kind: InputKind, bounds: Bounds) -> None:
        super().__init__(layout)
        self.kind, self.bounds, self._top = kind, bounds, INPUT_LEVELS[kind][-1]
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("zero_point", torch.tensor(0))

    @torch.no_grad()
    def fit(self, rows: Tensor, rectify: bool) -> None:
        """Choose both ends of the range for the least squared error."""
        values = rows.float().nan_to_num(0, 0, 0).clamp_(self.bounds.low, self.bounds.high).cpu()
        low, high = min(float(values.min()), 0), max(float(values.max()), _LEAST_RANGE)
        counts = values.histc(_BINS, low, high)
        centres = torch.linspace(low, high, 2 * _BINS + 1)[1::2]
        lows, highs = low * _SHARES[:, None], high * _SHARES[None]
        below = (lows - centres).relu().square() @ counts
        above = (centres - highs.T).relu().square() @ counts
        # Zero is a level, so the values that a ReLU has cut cost nothing.
        rounding = ((highs - lows) / self._top).square() / 12 * values.count_nonzero()
        errors = rounding + _CLIPPING_COST * (below[:, None] + above[None])
        first, second = divmod(int(errors.argmin()), len(_SHARES))
        room = 1 + min(_FEW_VALUES / values.numel(), 1) ** 0.25 / 4
        widened = (room if number == len(_SHARES) - 1 else 1 for number in (first, second))
        self._span(next(widened) * float(lows[first]), next(widened) * float(highs[0, second]))

    def _span(self, low: float, high: float) -> None:
        low, high = max(low, self.bounds.low), min(high, self.bounds.high)
        # Just within the bounds, so that a runtime can leave a ReLU6 to the rounding.
        scale = torch.tensor((high - low) / self._top).nextafter(torch.zeros(()))
        self.scale.copy_(scale)
        self.zero_point.fill_(round(-low / float(scale)))

    def forward(self, x: Tensor) -> Tensor:
        exact, least = x.detach().float(), -self.zero_point.float()
        value = (exact / self.scale).round_().clamp_(least, least + self._top).mul_(self.scale)
        if not x.requires_grad:
            return value.to(x.dtype)
        is_within = (value - exact).abs_() <= self.scale
        return estimators.straight_through(value.to(x.dtype), x.where(is_within, 0))

    def freeze(self) -> FrozenInput:
        return FrozenInput(self.kind, self.scale.clone(), zero_point=int(self.zero_point))
