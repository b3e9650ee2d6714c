"""Large float32 products. On AMD processors oneDNN's are over twice as fast as torch's default."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: Multiply-adds below which changing the layout costs more than oneDNN saves.
_LEAST_WORK = 1 << 24
#: The same for a matrix's values, however many rows it multiplies.
LEAST_MATRIX = 1 << 15
#: Fewer rows do not pay for transposing the matrix.
_ROWS_TO_TRANSPOSE = 128
_PANEL = 768


def _suits_onednn(left: Tensor, right: Tensor, rows: int) -> bool:
    """For `rows` vectors of `left` times a matrix of `right`."""
    length, columns = right.shape[-2:]
    size = length * columns
    is_large = min(rows, columns) >= 32 and size >= LEAST_MATRIX and rows * size >= _LEAST_WORK
    is_plain = left.is_cpu and left.dtype == right.dtype == torch.float32
    is_wanted = torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    return is_large and is_plain and is_wanted


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with its gradients."""
    is_usual = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    if not (is_usual and _suits_onednn(input, weight.T, input.shape[:-1].numel())):
        return F.linear(input, weight, bias)
    # oneDNN ignores the strides of what it is given.
    rows = input.flatten(0, -2).contiguous().to_mkldnn()
    bias = None if bias is None else bias.contiguous()
    return F.linear(rows, weight.contiguous(), bias).to_dense().view(*input.shape[:-1], -1)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Tensor:
    """`torch.addmm`, which is GPT-2's Linear."""
    is_layer = not options and input.shape == mat2.shape[1:] and len(mat1) >= _ROWS_TO_TRANSPOSE
    if is_layer and _suits_onednn(mat1, mat2, len(mat1)):
        return linear(mat1, mat2.T, input)
    return torch.addmm(input, mat1, mat2, **options)


#: By the function or operator that each stands in for.
FASTER: dict[Any, Callable[..., Tensor]] = {
    F.linear: linear,
    torch.ops.aten.linear.default: linear,
    torch.addmm: addmm,
    torch.ops.aten.addmm.default: addmm,
}


class FasterProducts(TorchFunctionMode):
    """Inside it, Linear layers take the products of this module. Every other call gets slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return FASTER.get(func, func)(*args, **kwargs or {})


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for matrices or for stacks of them."""
    if not _suits_onednn(left, right, left.shape[-2]) or left.shape[:-2] != right.shape[:-2]:
        return left @ right
    if left.ndim > 2:
        parts = [product(*pair) for pair in zip(left, right, strict=True)]
        return parts[0][None] if len(parts) == 1 else torch.stack(parts)
    return linear(left, right.T)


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
