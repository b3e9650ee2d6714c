"""Choose a layer's codes and steps for the least error in its outputs.

The error of a row q is (q - t) H (q - t)ᵀ, for its target t and the inputs' Gram matrix H.
Tensors are `[groups, blocks, rows, length]`: a convolution's groups have rows of their own, and
the blocks of a long row share its step. docs/training.md describes the stages.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantize_tool.fitting.grid import CodeGrid
from quantize_tool.schemes.weights import SMALLEST_SCALE
from quantize_tool.support.products import inverse, product

#: Compensation pushes the weights outwards, so the best step is larger than the plain one.
STEP_FACTORS = (0.9, 1.1, 1.3, 1.5)
_SWEEPS = 2
#: The pull towards the grid at each stage of annealing, relative to H's geometric mean.
_PULLS = torch.logspace(-0.3, 0.55, 7).tolist()
_STEPS_PER_PULL = 8
_LONGEST_COUPLED = 3072
_RATIO_ROUNDS = 6
_WHOLE_RATIOS = [below / above for below in range(1, 8) for above in range(1, 8)]
_BLOCK = 64
#: Weights in each batch of step factors that is rounded at once.
_MOST_STACKED = 1 << 24


class Rounded(NamedTuple):
    """The weights are `levels * step`. `error` has the step's shape."""

    levels: Tensor
    step: Tensor
    error: Tensor

    def or_better(self, other: "Rounded") -> "Rounded":
        wins = other.error < self.error
        return Rounded(*(torch.where(wins, new, old) for new, old in zip(other, self, strict=True)))


@dataclass(frozen=True)
class Problem:
    target: Tensor
    #: Positive definite, `[groups, blocks, length, length]`.
    gram: Tensor
    grid: CodeGrid
    #: 0 where a weight was pruned, else 1; None if none was.
    free: Tensor | None = None

    def by_step(self, values: Tensor) -> Tensor:
        """Sums over the weights that share a step."""
        return values.sum((1, 3) if self.grid.per_row else (0, 1, 2, 3), keepdim=True)

    def plain_step(self) -> Tensor:
        rows = self.target.transpose(1, 2).flatten(2).flatten(0, 1)
        groups = len(self.target) if self.grid.per_row else 1
        return self.grid.plain_step(rows).view(groups, 1, -1, 1)

    def nearest(self, values: Tensor) -> Tensor:
        levels = self.grid.nearest(values)
        return levels if self.free is None else levels.mul_(self.free)

    def with_best_step(self, levels: Tensor) -> Rounded:
        """The levels with their best step, and its error less that of all-zero weights."""
        projected = product(levels, self.gram)
        overlap = self.by_step(projected * self.target).clamp(min=0)
        power = self.by_step(projected.mul_(levels)).clamp(min=1e-30)
        step = overlap / power
        return Rounded(levels, step.clamp(min=SMALLEST_SCALE), -step * overlap)

    def column_rounder(self, repeats: int = 1) -> Callable[[Tensor, int], Tensor]:
        if self.free is None:
            return lambda column, _: self.grid.nearest(column)
        free = _columns(self.free.repeat(1, 1, repeats, 1))
        return lambda column, index: self.grid.nearest(column).mul_(free[:, index : index + 1])


def _columns(rows: Tensor) -> Tensor:
    """A copy as `[groups * blocks, length, rows]`, in which a column is contiguous."""
    return rows.flatten(0, 1).transpose(1, 2).clone(memory_format=torch.contiguous_format)


def factored(gram: Tensor) -> tuple[Tensor, Tensor]:
    """U and d of H = U diag(d) Uᵀ, for each block of each group. U is unit upper triangular.

    U says how a column makes up for the errors before it, and d what its own rounding then costs.
    """
    gram = gram.flatten(0, 1)
    lower, failed = torch.linalg.cholesky_ex(gram.flip(1, 2))
    upper = lower.flip(1, 2)
    if failed.any():  # Rounding noise has outweighed the damping, so the columns stand alone.
        upper[failed > 0] = torch.diag_embed(gram[failed > 0].diagonal(dim1=1, dim2=2).sqrt())
    roots = upper.diagonal(dim1=1, dim2=2).clone()
    return upper.div_(roots[:, None]), roots.square()


def compensate(
    rows: Tensor, carry: Tensor, round_column: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Round column by column (GPTQ; Frantar et al., 2022), while later columns absorb the error.

    `carry` is from `factored`. Returns the weights as they stood when they were rounded, so they
    round to the chosen codes.
    """
    columns, errors = _columns(rows), _columns(rows)
    for start in range(0, columns.shape[1], _BLOCK):
        end = start + _BLOCK
        shares = carry[:, :end, start:end].mT.contiguous()
        columns[:, start:end] += product(shares[:, :, :start], errors[:, :start])
        block = errors[:, start:end]
        parts = (
            x.split(1, 1) for x in (columns[:, start:end], block, shares[:, :, start:].tril(-1))
        )
        for index, (column, error, share) in enumerate(zip(*parts, strict=True)):
            column.baddbmm_(share[:, :, :index], block[:, :index])
            error.sub_(round_column(column, start + index))
    return columns.mT.reshape(rows.shape)


def search_steps(problem: Problem, carry: Tensor, factors: tuple[float, ...]) -> Rounded:
    """Compensated rounding at several multiples of the plain step; each row keeps its best."""
    plain, best = problem.target / problem.plain_step(), None
    at_once = max(1, _MOST_STACKED // plain.numel())
    for start in range(0, len(factors), at_once):
        chosen = factors[start : start + at_once]
        stacked = torch.cat([plain / factor for factor in chosen], 2)
        stacked = compensate(stacked, carry, problem.column_rounder(len(chosen)))
        for values in stacked.chunk(len(chosen), 2):
            found = problem.with_best_step(problem.nearest(values))
            best = found if best is None else best.or_better(found)
    assert best is not None
    return best


def _settle(
    problem: Problem,
    step: Tensor,
    norms: Tensor,
    mover: Callable[[float], Callable[[Tensor], Tensor]],
) -> tuple[Tensor, Tensor]:
    """ADMM on the weights times `norms`. Returns levels and steps.

    `mover(pull)` maps a wish to move from the target to the move that the error allows.
    """
    target = problem.target * norms
    on_grid, dual, levels = target, torch.zeros_like(target), target
    for pull in _PULLS:
        move = mover(pull)
        for _ in range(_STEPS_PER_PULL):
            dual += move((on_grid - dual).sub_(target)).add_(target)
            levels = problem.nearest((dual / norms).div_(step))
            on_grid = levels * norms
            power = problem.by_step(on_grid.square())
            fitted = problem.by_step(dual * on_grid) / power
            step = torch.where(power > 0, fitted, step).clamp(min=SMALLEST_SCALE)
            dual -= on_grid.mul_(step)
        dual *= _PULLS[0] / _PULLS[1]
    return levels, step


def anneal(problem: Problem, step: Tensor) -> Rounded:
    """Let all weights of a row settle on the grid together, with a pull that starts weak.

    Unlike compensation, it leaves no column to the end with nothing to absorb its error.
    """
    norms = problem.gram.diagonal(dim1=2, dim2=3).sqrt()[:, :, None]
    correlation = problem.gram / norms / norms.mT
    unit = torch.linalg.cholesky(correlation).diagonal(dim1=2, dim2=3).log().mean(2).mul(2).exp()

    def mover(pull: float) -> Callable[[Tensor], Tensor]:
        correlation.diagonal(dim1=2, dim2=3).copy_((1 + pull * unit)[..., None])
        # Many steps share a pull, and products run several times as fast as triangular solves.
        shares = inverse(correlation).mul_((pull * unit)[..., None, None])
        return lambda wish: product(wish, shares)

    return problem.with_best_step(_settle(problem, step, norms, mover)[0])


def can_couple(problem: Problem) -> bool:
    return problem.gram.shape[:2] == (1, 1) and problem.gram.shape[2] <= _LONGEST_COUPLED


def anneal_coupled(problem: Problem, step: Tensor, outputs: Tensor) -> Rounded:
    """Anneal all rows together, for the error tr(G (Q - T) H (Q - T)ᵀ) with G = `outputs`."""

    def decomposed(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        norms = matrix.diagonal().sqrt()
        unit = matrix / norms / norms[:, None]
        # PyTorch 2.13 has no such kernel for Apple's GPUs.
        found = torch.linalg.eigh(unit.cpu() if unit.is_mps else unit)
        values, vectors = (part.to(matrix.device) for part in found)
        values = values.clamp(min=1e-6)
        return norms, values / values.log().mean().exp(), vectors

    row_norms, row_values, left = decomposed(outputs)
    column_norms, column_values, right = decomposed(problem.gram[0, 0])

    def mover(pull: float) -> Callable[[Tensor], Tensor]:
        shares = pull / (pull + row_values[:, None] * column_values)
        return lambda wish: product(
            product(left, product(product(left.T, wish[0, 0]), right).mul_(shares)), right.T
        )[None, None]

    levels, _ = _settle(problem, step, row_norms[:, None] * column_norms, mover)
    return problem.with_best_step(levels)


def slack(problem: Problem, found: Rounded) -> Tensor:
    """How far each level is from its best real value given all the others, in steps."""
    diagonal = problem.gram.diagonal(dim1=2, dim2=3)[:, :, None]
    return product(problem.target / found.step - found.levels, problem.gram).div_(diagonal)


def sweep(problem: Problem, found: Rounded) -> Rounded:
    """Set each code in turn to its best value given all the others."""
    levels, wanted = _columns(found.levels), _columns(slack(problem, found).add_(found.levels))
    gram, round_column = problem.gram.flatten(0, 1), problem.column_rounder()
    diagonal = gram.diagonal(dim1=1, dim2=2)[..., None]
    for start in range(0, levels.shape[1], _BLOCK):
        end, moves = start + _BLOCK, []
        block, coupling = wanted[:, start:end], gram[:, start:, start:end] / diagonal[:, start:]
        for index in range(block.shape[1]):
            level = round_column(block[:, index : index + 1], start + index)
            moves.append(level - levels[:, start + index : start + index + 1])
            later = coupling[:, index + 1 : _BLOCK, index : index + 1]
            block[:, index + 1 :].addcmul_(later, moves[-1], value=-1)
        moved = torch.cat(moves, 1)
        levels[:, start:end] += moved
        wanted[:, end:] -= product(coupling[:, _BLOCK:], moved)
    return problem.with_best_step(levels.mT.reshape(found.levels.shape))


def with_two_scales(problem: Problem, found: Rounded, whole: bool) -> tuple[Problem, Rounded]:
    """Give the layer's negative level the magnitude with the least error, and sweep again.

    With `whole`, the two levels are small whole numbers of one unit, as integer kernels need.
    """
    for _ in range(_RATIO_ROUNDS):
        parts = torch.stack([found.levels > 0, found.levels < 0]) * found.levels.sign() * found.step
        projected = torch.stack([product(part, problem.gram) for part in parts]).flatten(1)
        scales, failed = torch.linalg.solve_ex(
            projected @ parts.flatten(1).T, projected @ problem.target.flatten()
        )
        ratio = 1.0 if failed or not scales.min() > 0 else float(scales[1] / scales[0])
        ratio = min(max(ratio, 0.25), 4)
        if whole:
            ratio = min(_WHOLE_RATIOS, key=lambda near: abs(math.log(near / ratio)))
        change = abs(math.log(ratio / problem.grid.below))
        problem = replace(problem, grid=replace(problem.grid, below=ratio))
        found = problem.with_best_step(torch.where(found.levels < 0, -ratio, found.levels))
        if change < 0.03:
            break
        found = sweep(problem, found)
    return problem, found


def with_full_variance(problem: Problem, found: Rounded) -> Rounded:
    """Widen each step until the outputs vary as much as the target's.

    Least squares shrinks them, and an activation after the layer would then fire too seldom.
    """
    energy = problem.by_step(product(problem.target, problem.gram).mul_(problem.target))
    return found._replace(step=found.step * (energy / (1e-30 - found.error)).clamp(1, 2).sqrt())


def solve(problem: Problem, *, thorough: bool) -> Rounded:
    """The best codes and steps found. `thorough` adds annealing, which takes most of the time."""
    found = search_steps(problem, factored(problem.gram)[0], STEP_FACTORS)
    if thorough:
        found = sweep(problem, found).or_better(anneal(problem, found.step))
    for _ in range(_SWEEPS - thorough):
        found = sweep(problem, found)
    return found
