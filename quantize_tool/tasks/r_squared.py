"""R², from sums that are gathered row by row."""

import torch
from torch import Tensor


def r_squared_sums(values: Tensor, targets: Tensor, counted: Tensor, columns: int) -> Tensor:
    """For each row and column: the count, the squared error, the targets' sum and their squares."""
    counted = targets.isfinite() & counted
    values, targets, counted = (
        x.cpu().reshape(len(x), -1, columns) for x in (values, targets, counted)
    )
    errors, targets = (values - targets).where(counted, 0), targets.where(counted, 0).double()
    parts = counted, errors.double().square(), targets, targets.square()
    return torch.stack([part.sum(1, dtype=torch.float64) for part in parts], 1)


def with_common_variance(statistics: Tensor) -> Tensor:
    """`r_squared_sums` as if each row's targets varied as those of all rows do."""
    counts, totals = statistics[:, :1], statistics.sum(0)
    return torch.cat([statistics[:, :2], counts * totals[2:] / totals[0].clamp(min=1)], 1)


def _errors_and_variations(statistics: Tensor) -> tuple[Tensor, Tensor]:
    count, error, total, squares = statistics.sum(0)
    variation = squares - total.square() / count.clamp(min=1)
    varies = variation > 1e-12 * squares
    return error[varies], variation[varies]


def r_squared(statistics: Tensor) -> float:
    """R² times 100: the mean over the columns that vary."""
    error, variation = _errors_and_variations(statistics)
    return 100 * float((1 - error / variation).mean())


def weighted_r_squared(statistics: Tensor) -> float:
    """R² times 100, with each column weighed by its variance."""
    error, variation = _errors_and_variations(statistics)
    return 100 * float(1 - error.sum() / variation.sum())
