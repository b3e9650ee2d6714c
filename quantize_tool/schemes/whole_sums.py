"""Take a convolution's float sum to the very byte that an int8 kernel gives.

Float noise flips about one rounding in 100,000, and within a few layers those flips have drawn all
later roundings anew. The whole number behind a sum can be told in spite of that noise.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantize_tool.schemes import estimators


class WholeSum(nn.Module):
    """step * round((n + whole_bias) * unit / step), where the sum is n * unit + bias.

    It does nothing until it is settled. If the weights change afterwards, the result is still
    within a unit of the sum's own rounding.
    """

    #: For each channel: the unit, the bias, and the bias in whole units.
    rows: Tensor
    #: The step of the rounding that follows, or 0; and what every n is a multiple of.
    steps: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(3, channels))
        self.register_buffer("steps", torch.zeros(2))
        #: Whether there is a step. Asking the tensor would wait for its device.
        self._is_settled = False

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._is_settled = not self.steps.is_meta and bool(self.steps[0])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.rows.element_size() < 4:  # The constants do not survive 16 bits.
            self.rows.zero_()
            self.unsettle()
        return self

    def settle(self, unit: Tensor, bias: Tensor, step: float, multiple: int) -> None:
        self.rows.copy_(torch.stack([unit, bias, (bias / unit).round()]))
        self.steps.copy_(torch.tensor([step, multiple]))
        self._is_settled = True

    def unsettle(self) -> None:
        self.steps.zero_()
        self._is_settled = False

    def forward(self, total: Tensor) -> Tensor:
        if not self._is_settled or {total.dtype, self.rows.dtype} != {torch.float32}:
            return total
        step, multiple = self.steps
        unit, bias, whole_bias = self.rows.view(3, -1, *[1] * (total.ndim - 2))
        whole = (total.detach() - bias).div_(unit * multiple).round_().mul_(multiple)
        value = whole.add_(whole_bias).mul_(unit / step).round_().mul_(step)
        return estimators.straight_through(value, total) if total.requires_grad else value
