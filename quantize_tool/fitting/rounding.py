"""Error-compensated rounding of one layer, after GPTQ (Frantar et al., 2022).

Columns are rounded one at a time, and those still free absorb each rounding error as far as the
inputs' correlations allow. Tensors have a leading axis for a convolution's groups.
"""

import torch
from torch import Tensor

from quantize_tool.schemes.weights import WeightQuantizer

_BLOCK = 128


def fit_layer(
    quantizer: WeightQuantizer, weight: Tensor, gram: Tensor, cross: Tensor, rows: int
) -> Tensor:
    """Fit the quantizer, and return latent weights whose codes best give the float outputs.

    `gram` is E[q qᵀ] and `cross` E[x qᵀ], for the float model's inputs x and this model's inputs q.
    """
    groups, length, _ = gram.shape
    # With few rows for each column the correlations are mostly noise, so trust them less.
    energy = gram.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-12)[:, None, None]
    damped = gram + (0.01 + 0.2 * length / rows) * energy * torch.eye(length, device=gram.device)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    grouped = weight.view(groups, -1, length)
    # Also undo what earlier layers got wrong, as far as a linear map can.
    target = grouped + grouped @ (cross - gram) @ inverse
    quantizer.fit(target.flatten(0, 1))
    order = gram.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True, stable=True)
    compensated = torch.empty_like(target)
    compensated[..., order] = _compensate(
        quantizer, target[..., order], inverse[:, order][..., order]
    )

    def refit(latent: Tensor) -> tuple[Tensor, Tensor]:
        """The best factor on each row's scale, and the error that is left."""
        rounded = quantizer(latent.flatten(0, 1)).view_as(target)
        projected = rounded @ damped
        shape = quantizer.log_scale.shape if quantizer.log_scale.requires_grad else (1, 1)
        overlap, power = (
            (x * projected).flatten(0, 1).sum_to_size(shape) for x in (target, rounded)
        )
        factor = torch.where(power > 0, overlap / power, 1).clamp(0.25, 4)
        return factor, (factor**2 * power - 2 * factor * overlap).sum()

    # A scheme whose codes depend on whole rows cannot be steered column by column.
    latent, factor, _ = min(
        ((x, *refit(x)) for x in (compensated, target)), key=lambda c: float(c[2])
    )
    quantizer.log_scale.add_(factor.log())
    return latent.flatten(0, 1)


def _compensate(quantizer: WeightQuantizer, weight: Tensor, inverse: Tensor) -> Tensor:
    """Each column as it stood when its turn came."""
    spread = torch.linalg.cholesky(inverse, upper=True)
    spread = spread / spread.diagonal(dim1=1, dim2=2)[..., None]
    groups, outputs, length = weight.shape
    columns = weight.transpose(1, 2).contiguous()
    positive, negative = quantizer.scales()
    for start in range(0, length, _BLOCK):
        end = min(start + _BLOCK, length)
        errors = columns.new_empty(groups, end - start, outputs)
        for index in range(start, end):
            column = columns[:, index].reshape(-1, 1)
            try:
                codes = quantizer.encode(column, quantizer.threshold)
            except (RuntimeError, IndexError):
                return weight
            error = (column - codes * torch.where(codes > 0, positive, negative)).view(
                groups, 1, -1
            )
            errors[:, index - start] = error[:, 0]
            columns[:, index + 1 : end] -= spread[:, index, index + 1 : end, None] * error
        columns[:, end:] -= spread[:, start:end, end:].transpose(1, 2) @ errors
    return columns.transpose(1, 2)
