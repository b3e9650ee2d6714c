"""Score the outputs that a file would give if its error were larger or smaller."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.losses import log_odds
from quantize_tool.tasks.scoring import Score, ScoreTally
from quantize_tool.tasks.task import Outputs, Task

#: On the squared error. From one to the next is about a bit for each weight.
FACTORS = (1 / 64, 1 / 16, 1 / 4, 4.0, 16.0, 64.0)


class ScaledErrors:
    def __init__(self, task: Task, factors: Iterable[float]) -> None:
        self._tallies = {factor: ScoreTally(task) for factor in factors}
        self._chances = {part.output for part in (task, *task.others) if part.gives_probabilities}

    def add(self, batch: FeedBatch, student: Outputs, teacher: Outputs) -> None:
        for factor, tally in list(self._tallies.items()):
            outputs = {
                name: _scaled(x, teacher.get(name, x), math.sqrt(factor), name in self._chances)
                for name, x in student.items()
            }
            try:
                tally.add(batch, outputs, teacher)
            except InputError:  # As from a decoder that is given a score above 1.
                del self._tallies[factor]

    def scores(self) -> dict[float, Score]:
        return {factor: tally.score() for factor, tally in self._tallies.items()}


def _scaled(found: Tensor, expected: Tensor, gain: float, are_chances: bool) -> Tensor:
    if not found.is_floating_point() or found.shape != expected.shape:
        return found
    expected = expected.to(found)
    if are_chances:
        scaled = torch.lerp(log_odds(expected), log_odds(found), gain).sigmoid()
    else:
        scaled = torch.lerp(expected, found, gain)
    return scaled.where(scaled.isfinite(), found)
