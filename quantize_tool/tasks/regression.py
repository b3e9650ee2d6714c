"""Values: numbers, images or waveforms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.clues import Clues
from quantize_tool.tasks.labels import bad_shape
from quantize_tool.tasks.measures import (
    Limits,
    Measure,
    Statistics,
    by_row,
    mean_of,
    points,
    row_sums,
)
from quantize_tool.tasks.r_squared import (
    r_squared,
    r_squared_sums,
    weighted_r_squared,
    with_common_variance,
)
from quantize_tool.tasks.rare import Hits, sign_hits
from quantize_tool.tasks.task import Shown, Task

#: Stands in for the infinite ratio of two equal signals.
_MOST_DECIBELS = 100.0
_MOST_COLUMNS = 256
_SHORTEST_WAVEFORM = 256


def _psnr(statistics: Tensor) -> float:
    """The PSNR, from each row's (squared error, count, lowest target, highest target)."""
    low, high = float(statistics[:, 2].min()), float(statistics[:, 3].max())
    peak = high - low
    for start, end in ((0, 1), (-1, 1), (0, 255)):
        slack = (end - start) / 4
        if start - slack <= low and start + slack < high <= end + slack:
            peak = end - start
            break
    error = max(mean_of(statistics[:, :2]), peak**2 * 10 ** (-_MOST_DECIBELS / 10))
    return 10 * math.log10(peak**2 / error) if 0 < error < math.inf and peak else math.nan


def _with_common_peak(statistics: Tensor) -> Tensor:
    ends = torch.stack([statistics[:, 2].min(), statistics[:, 3].max()])
    return torch.cat([statistics[:, :2], ends.expand(len(statistics), 2)], 1)


def _si_sdr(values: Tensor, targets: Tensor) -> Tensor:
    """The scale-invariant signal-to-distortion ratio of each waveform (Le Roux et al., 2019)."""
    values, targets = values.cpu().double(), targets.cpu().double()
    energy = targets.square().sum(-1, keepdim=True)
    signal = targets * (values * targets).sum(-1, keepdim=True) / energy
    ratio = (signal.square().sum(-1) + 1e-30) / ((values - signal).square().sum(-1) + 1e-30)
    decibels = (10 * ratio.log10()).clamp(-_MOST_DECIBELS, _MOST_DECIBELS)
    return row_sums(decibels.where(values.any(-1), -_MOST_DECIBELS), energy[..., 0] > 0)


def _at_least(close: float, broken: float) -> Limits:
    """Limits for decibels against float, where the float model itself has the most."""
    return points(_MOST_DECIBELS - close, _MOST_DECIBELS - broken)


R_SQUARED = Measure("R²", r_squared, unit="", for_some_rows=with_common_variance)
R_SQUARED_AGREEMENT = Measure(
    "agreement", r_squared, points(2, 20), for_some_rows=with_common_variance, judges_one_row=True
)
PSNR = Measure("PSNR", _psnr, points(0.5, 3), " dB", for_some_rows=_with_common_peak)
SI_SDR = Measure("SI-SDR", mean_of, points(0.5, 3), " dB")
PSNR_AGAINST_FLOAT = replace(
    PSNR,
    name="PSNR against float",
    limits=_at_least(38, 25),
    perfect=_MOST_DECIBELS,
    judges_one_row=True,
)
SI_SDR_AGAINST_FLOAT = Measure(
    "SI-SDR against float", mean_of, _at_least(22, 10), " dB", perfect=_MOST_DECIBELS
)
_WEIGHTED_AGREEMENT = replace(R_SQUARED_AGREEMENT, value=weighted_r_squared)
_UNGRADED_R_SQUARED = replace(R_SQUARED, limits=None)


@dataclass(frozen=True, kw_only=True)
class Regression(Task):
    name = "regression"

    form: Literal["numbers", "image", "waveform"] = "numbers"
    #: The quantities of a flat output, each with its own mean and variance; else 1.
    columns: int = 1
    #: True if a row's one value may be the logit of a yes.
    may_be_logit: bool = False

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        if clues.labels is not None:
            return 0.99 * clues.labels_match
        values, given = clues.values, clues.first_input.float()
        if values.shape != given.shape:
            return 0.5 if _is_waveform(clues) else 0.1
        rebuilds_input = (values - given).square().mean() < 0.2 * given.var()
        return 1.25 if rebuilds_input else 0.5

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        if clues.labels is not None and not clues.labels_match:
            raise bad_shape(clues.label_shape, clues.row_shape, "targets shaped like the output")
        shape = clues.row_shape
        if len(shape) == 3 and shape[0] in (1, 3, 4) and min(shape[1:]) >= 8:
            return cls(output=clues.name, form="image")
        if _is_waveform(clues):
            return cls(output=clues.name, form="waveform")
        is_flat = len(shape) == 1 and shape[0] <= _MOST_COLUMNS and len(clues.values) > 1
        follows_input = shape == clues.first_input.shape[1:2]
        return cls(
            output=clues.name,
            columns=shape[0] if is_flat and not follows_input else 1,
            may_be_logit=math.prod(shape) == 1 and clues.looks_like_logits,
        )

    @property
    def may_mark_positions(self) -> bool:
        return not self.is_certain  # A detector may put its boxes and scores in one output.

    def chance(self) -> float | None:
        return 0 if self.form == "numbers" else None

    def targets(self, labels: Tensor, rows: Sequence[int] = ()) -> Tensor:
        return labels.float()

    def _shaped(self, targets: Tensor, values: Tensor) -> Tensor:
        if targets.numel() != values.numel():
            raise bad_shape(targets.shape[1:], values.shape[1:], "targets shaped like the output")
        return targets.reshape(values.shape)

    def loss(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Tensor:
        return self.distance(values, self._shaped(targets, values), batch, 1)

    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        targets = self._shaped(targets, values)
        sums = r_squared_sums(values, targets, self.is_real(values, batch), self.columns)
        if self.form == "numbers":
            return {R_SQUARED: sums}
        signal = PSNR if self.form == "image" else SI_SDR
        return {signal: self._signal(values, targets), _UNGRADED_R_SQUARED: sums}

    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        # Columns that a guessed task's output barely uses must not weigh as much as the others.
        agreement = R_SQUARED_AGREEMENT if self.is_certain else _WEIGHTED_AGREEMENT
        real = self.is_real(values, batch)
        statistics = {agreement: r_squared_sums(values, expected, real, self.columns)}
        if self.form != "numbers":
            signal = PSNR_AGAINST_FLOAT if self.form == "image" else SI_SDR_AGAINST_FLOAT
            statistics[signal] = self._signal(values, expected)
        return statistics

    def hits(
        self, values: Tensor, expected: Tensor, targets: Tensor | None, batch: FeedBatch
    ) -> Hits:
        return sign_hits(values, expected) if self.may_be_logit and not self.is_certain else {}

    def shown(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, name_of: Callable[[int], str]
    ) -> tuple[Shown, Shown]:
        if self.form == "image":
            return values[0], expected[0]
        return super().shown(values, expected, batch, name_of)

    def _signal(self, values: Tensor, targets: Tensor) -> Tensor:
        if self.form == "waveform":
            return _si_sdr(values, targets)
        known = targets.isfinite()
        ends = targets.where(known, torch.inf), -targets.where(known, -torch.inf)
        low, high = (by_row(x).amin(1, keepdim=True).cpu().double() for x in ends)
        return torch.cat([row_sums((values - targets).square(), known), low, -high], 1)


def _is_waveform(clues: Clues) -> bool:
    """One or a few channels, about as long as the input's."""
    values, given = clues.values, clues.first_input
    if not (1 < values.ndim <= 3 and 1 < given.ndim <= 3 and given.is_floating_point()):
        return False
    length = values.shape[-1]
    is_long = length >= _SHORTEST_WAVEFORM and abs(length - given.shape[-1]) <= length / 10
    return is_long and values[0].numel() <= 8 * length
