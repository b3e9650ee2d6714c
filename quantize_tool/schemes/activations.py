"""Quantizers for a layer's input. docs/formats.md gives the arithmetic that they must match."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from quantize_tool.formats.levels import INPUT_LEVELS, InputKind
from quantize_tool.schemes import estimators

_FIT_ROWS = 4096
_FIT_VALUES = 1 << 17
#: Ranges to try for six bits, as shares of the largest magnitude.
_CLIPS = torch.logspace(-1, 0.05, 22).tolist()


@dataclass(frozen=True)
class InputLayout:
    """Where a layer's input has its channels: axis 1 for a convolution, -1 for a Linear."""

    channels: int
    axis: int

    def along_channels(self, values: Tensor, like: Tensor) -> Tensor:
        return values if self.axis == -1 else values.reshape(-1, *[1] * (like.ndim - 2))

    def sample(self, x: Tensor) -> Tensor:
        """Some `[rows, channels]` of `x`, picked at random but the same on each call."""
        rows = x.detach().movedim(self.axis, -1).reshape(-1, self.channels)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        return rows[order[:_FIT_ROWS].to(x.device)].float()


@dataclass(frozen=True)
class FrozenInput:
    """An input quantizer's constants, as a node stores them."""

    kind: InputKind
    scale: Tensor | None = None
    thresholds: Tensor | None = None
    zero_point: int = 0


class InputQuantizer(nn.Module):
    #: True if the quantizer can stand in for a ReLU in front of it.
    replaces_relu: ClassVar[bool] = False

    def __init__(self, layout: InputLayout) -> None:
        super().__init__()
        self.layout = layout

    def fit(self, rows: Tensor, rectify: bool) -> None:
        """Calibrate on `[rows, channels]`. With `rectify`, imitate the ReLU that was removed."""

    def freeze(self) -> FrozenInput | None:
        """Its constants; None if no node has such an input, and standard operators do the work."""
        return None


def _levels(x: Tensor, edges: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """scale * (level - zero_point), with levels from -1 to +1 and one step up at each edge."""
    passed = (x >= edges[0]).to(x.dtype)
    passed = passed + (x >= edges[1]).to(x.dtype) if len(edges) == 2 else passed + passed
    return passed.sub_((1 + zero_point).to(x.dtype)).mul_(scale.to(x.dtype))


class _ToLevels(torch.autograd.Function):
    """Differentiates as scale * (f(u) - zero_point), u = (x - centre) / scale, f' the estimator."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, centre: Tensor, scale: Tensor, edges: Tensor, zero: Tensor, rule: str
    ) -> Tensor:
        value = _levels(x, edges, scale, zero)
        ctx.save_for_backward(x, centre, scale, value)
        ctx.rule = rule
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, centre, scale, value = ctx.saved_tensors
        normalised = (x - centre.to(x.dtype)).div_(scale)
        passed = gradient
        if ctx.rule == "clipped":
            passed = normalised.abs().le_(1).mul_(gradient)
        elif ctx.rule == "bireal":
            passed = normalised.abs().mul_(-2).add_(2).clamp_(min=0).mul_(gradient)
        to_scale = (gradient * value).sum() / scale - normalised.mul_(passed).sum()
        return passed, -passed.sum_to_size(centre.shape), to_scale, None, None, None


class LevelQuantizer(InputQuantizer):
    """A few levels, with a learned scale and a learned threshold for each channel.

    Inputs that are never negative get the zero point -1: the lowest level then stands for 0.0,
    so that the layer sees what a ReLU gave it and a padded border needs no third value.
    """

    replaces_relu = True
    kind: ClassVar[InputKind]
    #: The thresholds' distances from the channel's centre, in units of the scale.
    spacing: ClassVar[tuple[float, ...]]
    zero_points: ClassVar[tuple[int, ...]] = (0, -1)
    zero_point: Tensor

    def __init__(self, layout: InputLayout, estimator: str = "clipped") -> None:
        super().__init__(layout)
        self.estimator = estimators.check_estimator(estimator)
        self.log_scale = nn.Parameter(torch.zeros(()))
        # In units of the scale, so that one learning rate suits every layer.
        self.centre = nn.Parameter(torch.zeros(layout.channels))
        self.register_buffer("zero_point", torch.tensor(self.zero_points[0]))

    def thresholds(self) -> Tensor:
        centre, scale = self.centre.detach(), self.log_scale.detach().exp()
        return torch.stack([(centre + offset) * scale for offset in self.spacing])

    @torch.no_grad()
    def fit(self, rows: Tensor, rectify: bool) -> None:
        """Choose the zero point and scale with the least squared error."""
        target = (rows.relu() if rectify else rows).flatten()[:_FIT_VALUES]
        spread = target.square().mean().sqrt().clamp(min=1e-6)
        spacing = torch.tensor(self.spacing, device=rows.device)

        def error(choice: tuple[int, float]) -> float:
            zero_point, scale = torch.tensor(choice[0], device=rows.device), choice[1] * spread
            value = _levels(target, (spacing - zero_point) * scale, scale, zero_point)
            return float((value - target).square().mean())

        zero_points = (-1,) if target.min() >= 0 else self.zero_points
        factors = torch.logspace(-0.6, 0.6, 25).tolist()
        zero_point, factor = min(((z, f) for z in zero_points for f in factors), key=error)
        self.zero_point.fill_(zero_point)
        self.log_scale.copy_((factor * spread).log())
        self.centre.fill_(-zero_point)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.log_scale.exp()
        centre = self.layout.along_channels(self.centre * scale, x)
        edges = self.thresholds().reshape(-1, *centre.shape)
        value: Tensor = _ToLevels.apply(x, centre, scale, edges, self.zero_point, self.estimator)
        return value

    def freeze(self) -> FrozenInput:
        scale = self.log_scale.detach().exp()
        return FrozenInput(self.kind, scale, self.thresholds(), int(self.zero_point))


class BinaryInput(LevelQuantizer):
    """s * sign(x - b), shifted up by s where the input is never negative."""

    kind = "binary"
    spacing = (0.0,)


class StepInput(BinaryInput):
    """s * [x > b]."""

    zero_points = (-1,)

    def thresholds(self) -> Tensor:
        edges = super().thresholds()
        return edges.nextafter(torch.full_like(edges, torch.inf))


class TernaryInput(LevelQuantizer):
    """s * clip(round((x - b) / s), -1, 1), shifted up by s where the input is never negative."""

    kind = "ternary"
    spacing = (-0.5, 0.5)


def _int8_rows(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
    return (x / step).round() * step


def _in_range(x: Tensor, kind: InputKind, scale: Tensor, zero_point: Tensor) -> Tensor:
    least, most = (float(INPUT_LEVELS[kind][end]) - zero_point for end in (0, -1))
    return (x / scale).round().clamp(least, most) * scale


class RangeQuantizer(InputQuantizer):
    """Evenly spaced levels over a calibrated range, which starts at 0 if no input is negative."""

    kind: ClassVar[InputKind]
    scale: Tensor
    zero_point: Tensor

    def __init__(self, layout: InputLayout) -> None:
        super().__init__(layout)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("zero_point", torch.tensor(0))

    @torch.no_grad()
    def fit(self, rows: Tensor, rectify: bool) -> None:
        levels = INPUT_LEVELS[self.kind]
        self.zero_point.fill_(levels[0] if rows.min() >= 0 else 0)
        whole_range = rows.abs().max().clamp(min=1e-6) / (levels[-1] - self.zero_point)
        self.scale.copy_(self._choose_scale(rows, whole_range))

    def cover(self, low: Tensor, high: Tensor) -> None:
        """Take the narrowest range that holds these two values."""
        levels = INPUT_LEVELS[self.kind]
        self.zero_point.fill_(levels[0] if low >= 0 else 0)
        self.scale.copy_(torch.maximum(-low, high) / (levels[-1] - self.zero_point))

    def _choose_scale(self, rows: Tensor, whole_range: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        exact = x.detach().float()
        value = _in_range(exact, self.kind, self.scale, self.zero_point)
        within_range = (value - exact).abs() <= self.scale
        return estimators.straight_through(value.to(x.dtype), x * within_range)

    def freeze(self) -> FrozenInput:
        return FrozenInput(self.kind, self.scale.clone(), zero_point=int(self.zero_point))


class Int8Input(RangeQuantizer):
    """A calibrated range for a convolution; for a Linear, each row's own range at run time."""

    kind = "int8"

    def _choose_scale(self, rows: Tensor, whole_range: Tensor) -> Tensor:
        # The sample misses the rarest peaks, and a quarter more range costs a third of a bit.
        return 1.25 * whole_range

    def forward(self, x: Tensor) -> Tensor:
        if self.layout.axis != -1:
            return super().forward(x)
        return estimators.straight_through(_int8_rows(x.detach().float()).to(x.dtype), x)

    def freeze(self) -> FrozenInput:
        return FrozenInput("int8") if self.layout.axis == -1 else super().freeze()


class Int6Input(RangeQuantizer):
    """64 levels, few enough for Winograd in bytes, over the range with the least squared error."""

    kind = "int6"

    def _choose_scale(self, rows: Tensor, whole_range: Tensor) -> Tensor:
        sample = rows[:: -(-rows.numel() // (4 * _FIT_VALUES))]

        def error(clip: float) -> float:
            value = _in_range(sample, self.kind, clip * whole_range, self.zero_point)
            return float((value - sample).square().sum())

        best: float = min(_CLIPS, key=error)
        return best * whole_range


class TopKInput(InputQuantizer):
    """Each sample's `k` largest magnitudes, and zeros."""

    def __init__(self, layout: InputLayout, k: float) -> None:
        super().__init__(layout)
        self.k = estimators.check_k(k)

    def forward(self, x: Tensor) -> Tensor:
        return estimators.top_k(x, self.k)


def apply_frozen(frozen: FrozenInput, layout: InputLayout, x: Tensor) -> Tensor:
    """The quantizer's value from its constants, for layers that have no node of their own."""
    if frozen.scale is None:
        return _int8_rows(x)
    zero_point = torch.tensor(float(frozen.zero_point))
    if frozen.thresholds is None:
        return _in_range(x, frozen.kind, frozen.scale, zero_point)
    edges = torch.stack([layout.along_channels(row, x) for row in frozen.thresholds])
    return _levels(x, edges, frozen.scale, zero_point)
