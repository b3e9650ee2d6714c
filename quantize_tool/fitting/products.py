"""Large float32 products. On AMD processors oneDNN's are over twice as fast as torch's default."""

import torch
import torch.nn.functional as F
from torch import Tensor

#: Multiply-adds below which changing the layout costs more than oneDNN saves.
_LEAST_WORK = 1 << 24
_PANEL = 768


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for matrices or for stacks of them."""
    rows, columns = left.shape[-2], right.shape[-1]
    is_large = min(rows, columns) >= 32 and rows * columns * left.shape[-1] >= _LEAST_WORK
    is_plain = left.is_cpu and left.dtype == torch.float32 and left.shape[:-2] == right.shape[:-2]
    if not (is_large and is_plain and torch.backends.mkldnn.is_available()):
        return left @ right
    if left.ndim > 2:
        parts = [product(*pair) for pair in zip(left, right, strict=True)]
        return parts[0][None] if len(parts) == 1 else torch.stack(parts)
    return F.linear(left.contiguous().to_mkldnn(), right.T.contiguous().to_mkldnn()).to_dense()


def add_gram(total: Tensor, vectors: Tensor) -> None:
    """Add `vectorsᵀ vectors` to the upper triangle of `total`. `symmetric` gives the whole."""
    columns = vectors.mT.contiguous()
    for start in range(0, total.shape[-1], _PANEL):
        panel, rest = columns[..., start : start + _PANEL, :], columns[..., start:, :]
        total[..., start : start + _PANEL, start:] += product(panel, rest.mT)


def symmetric(upper: Tensor) -> Tensor:
    """The symmetric matrix with this upper triangle."""
    return upper.triu().add_(upper.triu(1).mT)


def inverse(matrix: Tensor) -> Tensor:
    """For well-conditioned positive definite matrices. Taken by halves, it is mostly products."""
    if (half := matrix.shape[-1] // 2) < _PANEL // 2:
        return torch.cholesky_inverse(torch.linalg.cholesky(matrix))
    first, corner = inverse(matrix[..., :half, :half]), matrix[..., :half, half:]
    solved = product(first, corner)
    last = inverse(matrix[..., half:, half:] - product(corner.mT, solved))
    corner = product(solved, last).neg_()
    top = torch.cat([first - product(corner, solved.mT), corner], -1)
    return torch.cat([top, torch.cat([corner.mT, last], -1)], -2)
