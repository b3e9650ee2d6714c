"""Fit one weight quantizer to a target, and give the latent weights that encode to its codes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantize_tool.fitting import rounding
from quantize_tool.fitting.grid import CodeGrid
from quantize_tool.fitting.rounding import Problem
from quantize_tool.fitting.statistics import as_blocks, from_blocks
from quantize_tool.schemes.pruning import pruned_mask
from quantize_tool.schemes.weights import SMALLEST_SCALE, WeightQuantizer

#: The share of its code's interval that a latent weight may start in.
_INSIDE = 0.96


@dataclass(frozen=True)
class FitOptions:
    """How to fit one layer."""

    #: Whether to anneal.
    thorough: bool = True
    #: False for a last layer, after which nothing depends on the variance of the outputs.
    full_variance: bool = True
    #: Whether TTQ's two scales must stand in a ratio of small whole numbers.
    whole_ratio: bool = False
    #: From `ErrorWeights.channels`, to let the errors of different rows cancel.
    outputs: Tensor | None = None


def fit_weights(
    quantizer: WeightQuantizer, weight: Tensor, target: Tensor, gram: Tensor, options: FitOptions
) -> Tensor:
    """Set the quantizer's scales, and give latent weights whose codes best match `target`.

    `weight` is the float one as rows. `target` and `gram` come from `LayerStatistics`.
    """
    length, pruned = weight.shape[1], pruned_mask(weight)
    if quantizer.tracking:
        latent = from_blocks(target, length)
    elif quantizer.threshold_in_steps is not None:
        order = gram.diagonal(dim1=2, dim2=3).sum((0, 1)).argsort(descending=True, stable=True)
        grid, free = CodeGrid(quantizer.codec, quantizer.per_channel), None
        if pruned is not None and grid.has_zero:
            free = as_blocks((~pruned).float().view(len(gram), -1, length))[..., order]
        problem = Problem(target[..., order], gram[:, :, order][..., order], grid, free)
        latent = from_blocks(_fit_codes(quantizer, problem, options)[..., order.argsort()], length)
    else:
        latent = _fit_by_own_rule(quantizer, target, gram, length)
    return latent if pruned is None or 0 not in quantizer.codec.levels else latent * ~pruned


def fit_alone(quantizer: WeightQuantizer, weight: Tensor) -> Tensor:
    """`fit_weights` for weights with no known inputs, such as tables: take the nearest codes."""
    if quantizer.tracking or quantizer.threshold_in_steps is None:
        return weight
    grid = CodeGrid(quantizer.codec, quantizer.per_channel)
    step = grid.plain_step(weight)
    quantizer.set_step(step)
    quantizer.fit_scale(weight, quantizer.codes(weight))
    reach = step * (grid.top + grid.codec.levels.step / 2)
    return weight.clamp(-reach, reach)


def _fit_codes(quantizer: WeightQuantizer, problem: Problem, options: FitOptions) -> Tensor:
    """Search freely for the best codes and steps, and give latent weights that encode to them."""
    couples = options.thorough and options.outputs is not None and rounding.can_couple(problem)
    found = rounding.solve(problem, thorough=options.thorough and not couples)
    if quantizer.has_two_scales:
        problem, found = rounding.with_two_scales(problem, found, options.whole_ratio)
    if couples and options.outputs is not None:
        found = rounding.anneal_coupled(problem, found.step, options.outputs)
    grid, slack = problem.grid, rounding.slack(problem, found)
    found = rounding.with_full_variance(problem, found) if options.full_variance else found
    quantizer.set_step(found.step.reshape(-1, 1), grid.below)
    codes = found.levels.sign() if grid.top == 1 else found.levels
    # A code that was a close call starts near its threshold, so that tuning flips it first.
    reach = _INSIDE * grid.codec.levels.step / 2
    return slack.clamp_(-reach, reach).add_(codes).mul_(found.step)


def _fit_by_own_rule(
    quantizer: WeightQuantizer, target: Tensor, gram: Tensor, length: int
) -> Tensor:
    """Compensated rounding through the scheme's own threshold and `encode`."""
    plain = from_blocks(target, length)
    quantizer.fit(plain)
    positive, negative = quantizer.scales()

    def round_column(column: Tensor, _: int) -> Tensor:
        by_block = column.view(*target.shape[:3]).transpose(1, 2).flatten(0, 1)
        codes = quantizer.encode(by_block, quantizer.threshold)
        rounded = codes * torch.where(codes > 0, positive, negative)
        return rounded.view(len(target), target.shape[2], -1).transpose(1, 2).reshape(column.shape)

    def refit(latent: Tensor) -> tuple[float, Tensor, Tensor]:
        """The error that is left after the best factor on each scale."""
        rounded = as_blocks(quantizer(latent).view(len(target), -1, length))
        projected = rounded @ gram
        shape = quantizer.log_scale.shape if quantizer.log_scale.requires_grad else (1, 1)
        overlap, power = (
            from_blocks(x * projected, length).sum_to_size(shape) for x in (target, rounded)
        )
        factor = torch.where(power > SMALLEST_SCALE**2, overlap / power, 1).clamp(0.25, 4)
        return float((factor**2 * power - 2 * factor * overlap).sum()), factor, latent

    candidates = [refit(plain)]
    try:
        compensated = rounding.compensate(target, rounding.factored(gram)[0], round_column)
        candidates.append(refit(from_blocks(compensated, length)))
    except (RuntimeError, IndexError):
        pass  # Codes that depend on whole rows cannot be steered column by column.
    _, factor, latent = min(candidates, key=lambda candidate: candidate[0])
    quantizer.log_scale.add_(factor.log())
    return latent
