"""A yes or a no for each of several labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL, FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.clues import Clues, without_ones
from quantize_tool.tasks.foreground import find_foreground
from quantize_tool.tasks.labels import bad_shape, refuse_labels
from quantize_tool.tasks.losses import binary_divergences, log_odds, masked_mean
from quantize_tool.tasks.measures import Measure, Statistics, percent, points, row_sums
from quantize_tool.tasks.rare import LABELS, Hits, label_overlaps
from quantize_tool.tasks.task import Shown, Task


def _mean_average_precision(statistics: Tensor) -> float:
    """The mean over the labels that have a positive, from [decisions, labels, (score, target)]."""
    scores, order = (-statistics[..., 0].T).contiguous().sort(1)
    positive = (statistics[..., 1].T.gather(1, order) >= 0.5).double()
    # Equal scores pass a threshold together, so each takes the precision at the last of them.
    passed = torch.searchsorted(scores, scores, right=True).clamp(min=1)
    precision = positive.cumsum(1).gather(1, passed - 1) / passed
    return 100 * float(((precision * positive).sum(1) / positive.sum(1)).nanmean())


MEAN_AVERAGE_PRECISION = Measure("mean average precision", _mean_average_precision, is_coarse=True)
POSITIVES = Measure("agreement on the positives", percent, points(10, 40), is_coarse=True)


@dataclass(frozen=True, kw_only=True)
class Multilabel(Task):
    name = "multilabel"

    #: Counted from the end. None if each position has a single score.
    label_axis: int | None = -1

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        if not without_ones(clues.row_shape) or clues.softmax_axis is not None:
            return 0
        if clues.labels is not None:
            return float(clues.labels_match and clues.has_yes_or_no_labels)
        foreground = find_foreground(clues)
        if foreground and foreground.channels and foreground.has_only_scores:
            return 1.05
        is_flat = clues.values.ndim == 2 and clues.values.shape != clues.first_input.shape
        return 0.8 * (is_flat and clues.last_step == "sigmoid" and not clues.is_named("box"))

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        if clues.softmax_axis is not None:
            raise InputError("The output is a softmax, so its classes exclude each other.")
        if clues.labels is not None and not clues.labels_match:
            raise bad_shape(clues.label_shape, clues.row_shape, "a 0 or a 1 for each output")
        foreground = find_foreground(clues)
        are_chances = bool(foreground and foreground.threshold) or clues.gives_probabilities
        axis = foreground.axis if foreground else -1
        return cls(output=clues.name, gives_probabilities=are_chances, label_axis=axis)

    def logits(self, values: Tensor) -> Tensor:
        return log_odds(values.float()) if self.gives_probabilities else values.float()

    def targets(self, labels: Tensor, rows: Sequence[int] = ()) -> Tensor:
        known = (labels >= 0) & (labels <= 1) | (labels == IGNORED_LABEL)
        refuse_labels(labels, ~known, rows, "each of several labels is 0 or 1. Correct it.")
        return labels.float()

    def loss(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Tensor:
        targets = targets.reshape(values.shape)
        losses = F.binary_cross_entropy_with_logits(self.logits(values), targets, reduction="none")
        return masked_mean(losses, self.is_real(values, batch) & (targets != IGNORED_LABEL))

    def distance(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, temperature: float
    ) -> Tensor:
        """The divergence for each positive, as a mean would vanish among many absent labels."""
        found, wanted, real = (
            self.logits(values),
            self.logits(expected),
            self.is_real(values, batch),
        )
        total = binary_divergences(found, wanted, temperature).where(real, 0).sum()
        return total / ((wanted > 0) & real).sum().clamp(min=len(values))

    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        targets = targets.reshape(values.shape)
        counted = self.is_real(values, batch) & (targets != IGNORED_LABEL)
        # What does not count becomes a negative that ranks last.
        pairs = values.float().where(counted, -torch.inf), targets.where(counted, 0)
        width = values.shape[-1] if values.ndim > 1 else 1
        return {MEAN_AVERAGE_PRECISION: torch.stack(pairs, -1).reshape(-1, width, 2).cpu()}

    def hits(
        self, values: Tensor, expected: Tensor, targets: Tensor | None, batch: FeedBatch
    ) -> Hits:
        counted, truth = self.is_real(values, batch), self.logits(expected) > 0
        if targets is not None:
            targets = targets.reshape(values.shape)
            counted, truth = counted & (targets != IGNORED_LABEL), targets >= 0.5
        axis = self.label_axis if values.ndim > 1 else None
        found, wanted, truth = (
            (x & counted)[..., None] if axis is None else (x & counted).movedim(axis, -1)
            for x in (self.logits(values) > 0, self.logits(expected) > 0, truth)
        )
        return {LABELS: (label_overlaps(found, truth), label_overlaps(wanted, truth))}

    def shown(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, name_of: Callable[[int], str]
    ) -> tuple[Shown, Shown]:
        def positives(x: Tensor) -> str:
            numbers = torch.where(self.logits(x).flatten() > 0)[0].tolist()
            return (
                (", ".join(map(name_of, numbers)) or "none")
                if x.ndim == 2
                else f"{len(numbers)} positives"
            )

        return positives(values), positives(expected)

    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        found, wanted = self.logits(values) > 0, self.logits(expected) > 0
        return {POSITIVES: row_sums(found & wanted, (found | wanted) & self.is_real(values, batch))}
