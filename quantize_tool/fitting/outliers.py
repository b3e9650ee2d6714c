"""Keep one row of data from deciding a layer's curvature.

A row can lie on a cliff of the model, such as a first token that only just becomes an attention
sink. Its gradient is then a hundred times the others', although its distance is bounded.
"""

import torch
from torch import Tensor

#: One row in so many may stand out, and its gradient may be this many times as long as the next.
_ROWS_PER_OUTLIER, _MOST_AHEAD = 64, 2


class GradientLimit:
    """For one call of a layer. It goes by the rows so far."""

    def __init__(self) -> None:
        self._norms = torch.zeros(0)

    def applied(self, gradient: Tensor, rows: int) -> Tensor:
        """The gradient of a batch, with that of any outlier shortened. Rows come first."""
        # A view, as images with their channels last would have to be copied to be flattened.
        by_row: Tensor = torch.atleast_1d(gradient)
        by_row = by_row.unflatten(0, (rows if len(by_row) % rows == 0 else 1, -1))
        norms = torch.linalg.vector_norm(by_row, dim=tuple(range(1, by_row.ndim))).float().cpu()
        self._norms = torch.cat([self._norms, norms[norms > 0]])
        if (seen := len(self._norms)) < 2:
            return gradient
        limit = _MOST_AHEAD * self._norms.topk(2 + seen // _ROWS_PER_OUTLIER).values[-1]
        if norms.max() <= limit:
            return gradient
        factors: Tensor = (limit / norms).clamp(max=1).to(by_row)
        return (by_row * factors.view(-1, *[1] * (by_row.ndim - 1))).reshape(gradient.shape)
