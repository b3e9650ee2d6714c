"""Round one layer so that each weight adds the same error, whatever its code then has to be."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from quantize_tool.fitting import rounding
from quantize_tool.fitting.sketches import LayerCurvature
from quantize_tool.fitting.statistics import as_blocks, from_blocks
from quantize_tool.schemes.pruning import pruned_mask
from quantize_tool.schemes.weights import SMALLEST_SCALE
from quantize_tool.support.products import product

Use = Literal["weight", "table", "tied table"]
#: What each row's importance gains of the layer's mean. The rows of a table that the data never
#: reached are most of it, and have only this, unless the table also scores every token.
_FLOORS: dict[Use, float] = {"weight": 0.1, "table": 0.7, "tied table": 0.15}
#: How much wider, in steps, the interval of a code is for each bit that the next one costs more.
#: Theory gives 0.058, but outside tables the shrinking that follows costs more than it shows.
_DEAD_ZONE, _TABLE_DEAD_ZONE, _WIDEST_DEAD_ZONE = 0.03, 0.06, 0.25
#: Error feedback needs room beyond the largest weight.
_HEADROOM = 0.94
#: Times a row's largest weight, a step at which all its codes are zero.
_COARSEST = 256
_SAMPLED_WEIGHTS = 16384
#: The share of its code's interval that a latent weight may start in.
_INSIDE = 0.96
_OFFSET_UNIT = _INSIDE / 2 / 127


class Rounding(NamedTuple):
    """The weights are `codes * step`. `latent`, in steps, rounds to the codes."""

    codes: Tensor
    latent: Tensor
    step: Tensor


class _Kept(NamedTuple):
    """The last rounding, in two bytes a weight. A search, its trial and the fit all ask for it."""

    codes: Tensor
    #: Of the latent weights from the codes.
    offsets: Tensor
    step: Tensor
    top: int


class CodedLayer:
    """A weight with its factored curvature, ready to be rounded for any error.

    Args:
        rows: The float weight.
        curvature: With the whole input matrix, or its diagonal for a weight that cannot be steered.
        gain: The factor on each row's output that BatchNorm or the like adds.
        use: A table's rows are looked up, and a tied one is a Linear's weight too.
    """

    def __init__(self, rows: Tensor, curvature: LayerCurvature, gain: Tensor, use: Use):
        self.rows, self._is_table = rows.detach().float(), use != "weight"
        self._groups, self._carry = len(curvature.inputs), None
        self._kept: _Kept | None = None
        inputs = curvature.damped_inputs()
        if curvature.is_full:
            energies = inputs.diagonal(dim1=2, dim2=3).sum((0, 1))
            self._order = energies.argsort(descending=True, stable=True)
            inputs = inputs.index_select(2, self._order).index_select(3, self._order)
            self._carry, self._pivots = rounding.factored(inputs)
        else:
            self._order = torch.arange(inputs.shape[2], device=rows.device)
            self._pivots = inputs.flatten(0, 1)
        # Rows compare only with their gains taken in, since a normalisation undoes any scale.
        squares = gain.square().clamp(min=1e-20)
        importance = curvature.importance.flatten() / squares
        typical = importance if self._is_table else importance.clamp(max=4 * importance.mean())
        importance = importance + _FLOORS[use] * typical.mean()
        pivots = self._pivots.reshape(self._groups, -1).mean(1, keepdim=True)
        #: Their product is twice what a squared error in one of the row's weights costs.
        self._importance, self._unit = (
            importance,
            (squares.view(self._groups, -1) * pivots).flatten(),
        )
        self._largest = self.rows.abs().amax(1)
        generator, size = torch.Generator().manual_seed(0), self.rows.numel()
        is_small = size <= _SAMPLED_WEIGHTS
        places = (
            torch.arange(size)
            if is_small
            else torch.randint(size, (_SAMPLED_WEIGHTS,), generator=generator)
        )
        self._sampled_rows, columns = torch.unravel_index(places.to(rows.device), rows.shape)
        self._sampled = self.rows[self._sampled_rows, columns]

    @property
    def sensitivity(self) -> float:
        """The mean error that a weight would add by being set to zero."""
        return float((self._importance * self._energies).mean() / 2)

    @property
    def _energies(self) -> Tensor:
        return self._unit * self.rows.square().mean(1)

    def add_floor(self, sensitivity: float) -> None:
        """Raise all rows' importance alike, by as much as gives this sensitivity."""
        self._importance += 2 * sensitivity / self._energies.mean().clamp(min=1e-30)

    def _steps(self, error: float, top: int) -> Tensor:
        """Rounding in steps of s leaves s² / 12 of squared error, and half of that is the cost."""
        # Apart, as the ratio may lie outside float32.
        step = math.sqrt(24 * error) * (self._importance * self._unit).clamp(min=1e-36).rsqrt()
        least = self._largest / (_HEADROOM * top)
        return step.clamp(least, _COARSEST * self._largest).clamp_(min=SMALLEST_SCALE)

    def estimate(self, error: float, top: int) -> tuple[float, float]:
        """About the bytes of the codes and the error that they add, from a sample of weights."""
        step = self._steps(error, top)[self._sampled_rows]
        codes = (self._sampled / step).round()
        counts = (codes + top).long().bincount()
        shares = counts[counts > 0] / len(codes)
        cost = (self._importance * self._unit)[self._sampled_rows]
        added = (cost * (codes * step - self._sampled).square()).mean() / 2
        return self.rows.numel() * float(-shares @ shares.log2()) / 8, self.rows.numel() * float(
            added
        )

    def rounded(self, error: float, top: int) -> Rounding:
        """Codes up to `top`, each row's later columns making up for its earlier ones."""
        step = self._steps(error, top)
        if self._carry is None or (step >= _COARSEST * self._largest).all():
            latent = self.rows / step[:, None]
            return Rounding(latent.round(), latent, step)
        kept = self._kept
        if kept is None or kept.top != top or not torch.equal(kept.step, step):
            kept = self._kept = self._with_feedback(step, top)
        codes = kept.codes.float()
        return Rounding(codes, codes.add(kept.offsets, alpha=_OFFSET_UNIT), step)

    def _with_feedback(self, step: Tensor, top: int) -> _Kept:
        assert self._carry is not None
        zone, pruned = (
            self._dead_zone(self._sampled / step[self._sampled_rows]),
            pruned_mask(self.rows),
        )
        free = None if pruned is None else self._in_blocks((~pruned).float()).flatten(0, 1).mT

        def nearest(values: Tensor) -> Tensor:
            return values.sub(values.sign(), alpha=zone).round_().clamp_(-top, top)

        def round_column(column: Tensor, index: int) -> Tensor:
            return nearest(column) if free is None else nearest(column) * free[:, index : index + 1]

        latent = rounding.compensate(
            self._in_blocks(self.rows / step[:, None]), self._carry, round_column
        )
        latent = from_blocks(latent[..., self._order.argsort()], self.rows.shape[1])
        latent = latent if pruned is None else latent * ~pruned
        codes = nearest(latent)
        offsets = latent.sub_(codes).div_(_OFFSET_UNIT).clamp_(-127, 127).round_()
        return _Kept(codes.to(torch.int8), offsets.to(torch.int8), step, top)

    def with_full_variance(self, found: Rounding) -> Rounding:
        """Rescale the steps until the outputs vary as they did. A dead zone shrinks them."""
        if self._carry is None:
            return found

        def energy(rows: Tensor) -> Tensor:
            assert self._carry is not None
            blocks = self._in_blocks(rows)
            parts = product(blocks.flatten(0, 1), self._carry).square_().mul_(self._pivots[:, None])
            return parts.view(blocks.shape).sum((1, 3)).flatten()

        factor = (energy(self.rows / found.step[:, None]) / energy(found.codes)).sqrt()
        return found._replace(step=found.step * factor.nan_to_num(1, 1, 1).clamp(0.7, 1.5))

    def _in_blocks(self, rows: Tensor) -> Tensor:
        return as_blocks(rows.reshape(self._groups, -1, rows.shape[1]))[..., self._order]

    def _dead_zone(self, sample: Tensor) -> float:
        zeros, ones = (int((sample.abs().round() == code).sum()) for code in (0, 1))
        saved_bits = math.log2((zeros + 1) / (ones / 2 + 1))
        zone = saved_bits * (_TABLE_DEAD_ZONE if self._is_table else _DEAD_ZONE)
        return min(max(zone, 0), _WIDEST_DEAD_ZONE)
