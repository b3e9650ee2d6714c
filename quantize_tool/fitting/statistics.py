"""Sums over a layer's inputs, from which its fit follows. They do not grow with the rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.support.products import add_gram, product, symmetric

#: Longer rows are fitted in blocks, as the Gram matrix would cost more than the fit is worth.
LONGEST_BLOCK = 6144
_LEAST_DAMPING = 0.01
#: Times the row length over the number of patches: with few, the correlations are mostly noise.
_NOISE_DAMPING = 0.1


class Patches(NamedTuple):
    """Vectors that a layer multiplies by its weight rows, or weighted sums of such vectors."""

    #: `[groups, count, length]`.
    inputs: Tensor
    #: `[count]`: how many times each takes the bias.
    ones: Tensor
    #: How many independent vectors they are worth.
    worth: float
    #: `[groups, count, rows]`: what the layer should give, without its bias.
    wanted: Tensor | None = None


def as_blocks(rows: Tensor) -> Tensor:
    """`[groups, rows, length]` as `[groups, blocks, rows, block length]`, padded with zeros."""
    blocks = -(-rows.shape[-1] // LONGEST_BLOCK)
    if blocks > 1:
        rows = F.pad(rows, (0, -rows.shape[-1] % blocks))
    return torch.unflatten(rows, 2, (blocks, -1)).transpose(1, 2)


def from_blocks(blocks: Tensor, length: int) -> Tensor:
    """Blocks as `[groups * rows, length]` again."""
    return blocks.transpose(1, 2).flatten(2).flatten(0, 1)[:, :length]


class LayerStatistics:
    """The sums for one layer. With `centred`, a bias takes up the mean error, and no codes do."""

    def __init__(self, weight: Tensor, groups: int, centred: bool) -> None:
        self.weight = weight.detach().float().reshape(groups, -1, weight.shape[1]).clone()
        self._centred, self._shift = centred, weight.new_zeros(()).float()
        self.worth = self._ones = 0.0
        shape = as_blocks(self.weight).shape
        self._gram = self.weight.new_zeros(*shape[:2], shape[3], shape[3])
        self._cross = self.weight.new_zeros(shape)
        self._input_sum = self.weight.new_zeros(groups, 1, weight.shape[1])
        self._error_sum = self.weight.new_zeros(groups, 1, shape[2])

    def add(self, patches: Patches) -> None:
        inputs, ones = patches.inputs, patches.ones[:, None]
        if not (count := float(ones.square().sum())):
            return
        error = None if patches.wanted is None else patches.wanted - product(inputs, self.weight.mT)
        if self._centred:
            # Taking out the first batch's mean keeps float32 sums exact enough.
            self._shift = self._shift if self._ones else ones.T @ inputs / count
            inputs = torch.addcmul(inputs, ones, self._shift, value=-1)
        self.worth, self._ones = self.worth + patches.worth, self._ones + count
        self._input_sum += ones.T @ inputs
        add_gram(self._gram, as_blocks(inputs))
        if error is not None:
            self._error_sum += ones.T @ error
            self._cross += as_blocks(product(error.mT, inputs))

    def target_and_gram(self) -> tuple[Tensor, Tensor]:
        """The float weights that best give what is wanted, and a positive definite Gram matrix."""
        gram, cross = symmetric(self._gram), self._cross
        if self._centred and self._ones:
            sums = as_blocks(self._input_sum)
            gram -= sums.mT @ (sums / self._ones)
            cross = cross - self._error_sum.mT[:, None] * (sums / self._ones)
        energies = gram.diagonal(dim1=2, dim2=3)
        mean = energies.mean((1, 2), keepdim=True)
        # Below this, a group's inputs are constant but for rounding noise.
        floor = 1e-9 * self._ones * self._shift.square().mean() + 1e-30
        is_live = (mean > floor) & gram.isfinite().all(3).all(2, keepdim=True)
        unit = torch.where(is_live, 1 / mean, 0)[..., None]
        gram, cross = (x.mul(unit).nan_to_num_(0, 0, 0) for x in (gram, cross))
        energies = gram.diagonal(dim1=2, dim2=3)
        # A few outlier channels must not set the damping of all the others.
        typical = energies.clamp(0, 4).mean(2, keepdim=True).clamp(min=1e-3)
        damping = _LEAST_DAMPING + _NOISE_DAMPING * gram.shape[-1] / max(self.worth, 1)
        energies += damping * (energies.clamp(min=0) + typical) / 2
        factor, failed = torch.linalg.cholesky_ex(gram)
        if failed.any():
            gram = torch.diag_embed(energies.abs() + typical)
            factor, cross = gram.sqrt(), torch.zeros_like(cross)
        # Blocks do not see each other, so each makes up for its share of the error.
        correction = torch.cholesky_solve(cross.mT, factor).mT / gram.shape[1]
        return as_blocks(self.weight) + correction, gram

    @property
    def is_underdetermined(self) -> bool:
        """Whether the inputs were too few, or too alike, to tell much about the layer."""
        sums = as_blocks(self._input_sum)[:, :, 0] if self._centred else torch.zeros(())
        energy = self._gram.diagonal(dim1=2, dim2=3) - sums.square() / max(self._ones, 1e-30)
        floor = 1e-9 * self._ones * self._shift.square().mean()
        return self.worth < self._gram.shape[-1] / 2 or not bool(energy.mean() > floor)

    def bias_change(self, fitted: Tensor) -> Tensor:
        """What to add to each row's bias once its weights are `fitted`."""
        count = max(self._ones, 1e-30)
        mean = self._input_sum / count + self._shift
        change = self._error_sum / count - mean @ (fitted.view_as(self.weight) - self.weight).mT
        return change.flatten().nan_to_num(0, 0, 0)
