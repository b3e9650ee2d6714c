"""A recurrent classifier that learns which steps to skip (Campos et al., 2018)."""

import torch
from torch import Tensor, nn

import quantize_tool as qt


class SkipRNN(nn.Module):
    """A GRU whose state is either updated or copied. It reads a 1x28x28 image row by row."""

    def __init__(self, features: int = 28, width: int = 64, classes: int = 10) -> None:
        super().__init__()
        self.cell = nn.GRUCell(features, width)
        self.gate = nn.Linear(width, 1)
        self.binarise = qt.nn.Round()
        self.head = nn.Linear(width, classes)
        nn.init.ones_(self.gate.bias)  # At first, every step updates.

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the 0 or 1 of each step's update gate, which a loss can charge for."""
        state = x.new_zeros(x.shape[0], self.cell.hidden_size)
        urge = x.new_ones(x.shape[0], 1)
        updates = []
        for row in x.flatten(1, -2).unbind(1):
            update = self.binarise(urge)
            state = update * self.cell(row, state) + (1 - update) * state
            increment = self.gate(state).sigmoid()
            # An update resets the urge; a skip lets it build up towards 1.
            urge = update * increment + (1 - update) * (urge + increment).clamp(max=1)
            updates.append(update)
        return self.head(state), torch.cat(updates, 1)
