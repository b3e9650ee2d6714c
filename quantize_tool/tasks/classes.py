"""One class of several, for each row or for each of its tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL, FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option
from quantize_tool.tasks.clues import Clues, padding_mask, without_ones
from quantize_tool.tasks.foreground import find_foreground
from quantize_tool.tasks.labels import bad_shape, class_numbers, refuse_labels
from quantize_tool.tasks.losses import (
    LOWEST_LOGIT,
    as_two_classes,
    cross_entropies,
    divergences,
    log_odds,
    masked_mean,
)
from quantize_tool.tasks.measures import (
    AGREEMENT,
    Measure,
    Statistics,
    mean_of,
    percent,
    points,
    row_means,
    row_sums,
)
from quantize_tool.tasks.rare import CLASSES, Hits, class_overlaps, sign_hits
from quantize_tool.tasks.task import Outputs, Shown, Task

#: Classes are skewed when the largest has twice the rows of the smallest, and this many more.
_SKEW_ROWS = 20
#: A class that takes this share of the tokens is the one for "no tag".
_UNTAGGED_SHARE = 0.6
_FEWEST_TAGGED_ROWS = 10


def _if_skewed(statistics: Tensor) -> Tensor | None:
    counts = statistics[:, 0].unique(return_counts=True)[1]
    is_skewed = len(counts) and counts.max() >= max(2 * counts.min(), counts.min() + _SKEW_ROWS)
    return statistics if is_skewed else None


def _mean_recall(statistics: Tensor) -> float:
    """The mean recall of the classes, from each decision's (label, whether it is right)."""
    labels = statistics[:, 0].long()
    return 100 * float((labels.bincount(statistics[:, 1]) / labels.bincount()).nanmean())


def _if_tagged(statistics: Tensor) -> Tensor | None:
    return statistics if statistics[:, 1].count_nonzero() >= _FEWEST_TAGGED_ROWS else None


TAG_F1 = Measure("F1 on the tags", percent, is_coarse=True, prepare=_if_tagged)
TAGS = Measure("agreement on the tags", percent, points(10, 40), is_coarse=True, prepare=_if_tagged)
ACCURACY = Measure("accuracy", percent, is_coarse=True)
BALANCED_ACCURACY = Measure("balanced accuracy", _mean_recall, is_coarse=True, prepare=_if_skewed)
DIVERGENCE = Measure("KL divergence", mean_of, None, "", lower_is_better=True, perfect=0)


@dataclass(frozen=True, kw_only=True)
class Classes(Task):
    name = "classes"
    has_class_logits = True
    tolerates_bf16 = True
    harmless_distance = 0.002

    classes: int
    #: Counted from the end. None for a single logit, which stands for two classes.
    class_axis: int | None = -1
    #: Whether a row has one class, or one for each position.
    has_positions: bool = False
    #: A tagger's class for the tokens that it does not mark.
    untagged: int | None = None
    #: True if some rows have no positive logit, as where each class is a yes or a no of its own.
    may_be_labels: bool = False

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        shape = without_ones(clues.row_shape)
        if clues.labels is None:
            if not shape:
                return float(clues.last_step == "sigmoid")
            if clues.softmax_axis is not None or clues.is_named("logits"):
                return 1
            foreground = find_foreground(clues)
            if foreground and foreground.background is not None:
                return 0.7
            return 0.3 if len(shape) == 1 and clues.values.shape[1] == shape[0] else 0
        if not shape:
            return float(clues.labels_match and clues.has_yes_or_no_labels)
        if clues.labels_match:
            return 1.1 * (_are_one_hot(clues) and clues.last_step != "sigmoid")
        return float(_class_axis(clues) is not None)

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        shape = without_ones(clues.row_shape)
        axis = _class_axis(clues) if shape else None
        if shape and axis is None:
            raise bad_shape(clues.label_shape, clues.row_shape, "class numbers")
        if clues.labels_match and shape and not _are_one_hot(clues):
            raise InputError(
                "The labels have a value for each class, but are not one-hot. Give class numbers, "
                f"or use {Option('task', 'multilabel')} or regression."
            )
        return cls(
            output=clues.name,
            classes=2 if axis is None else clues.values.shape[axis],
            class_axis=axis,
            has_positions=len(shape) > 1 or (clues.follows_tokens and clues.values.ndim > 2),
            gives_probabilities=clues.gives_probabilities,
            untagged=_untagged(clues) if axis == -1 else None,
            may_be_labels=clues.values.ndim == 2
            and clues.looks_like_logits
            and bool((clues.values.amax(1) < -1).any()),
        )

    def logits(self, values: Tensor, batch: FeedBatch | None = None) -> Tensor:
        """The values as logits, with the classes last."""
        if self.class_axis is None:
            odds = log_odds(values.float()) if self.gives_probabilities else values
            return as_two_classes(odds).reshape(-1, 2)
        logits = values.movedim(self.class_axis, -1)
        logits = logits.float().clamp(min=1e-12).log() if self.gives_probabilities else logits
        if self.has_positions:
            return logits
        # Where the classes are the tokens, as for an answer's start, padding is no choice.
        real = None if batch is None else self.unpadded(values, batch)
        logits = logits.reshape(-1, logits.shape[-1])
        return logits if real is None else logits.masked_fill(~real, LOWEST_LOGIT)

    def class_logits(self, outputs: Outputs) -> Tensor:
        return self.logits(outputs[self.output]).float().flatten(0, -2)

    def chance(self) -> float | None:
        return 100 / self.classes

    def targets(self, labels: Tensor, rows: Sequence[int] = ()) -> Tensor:
        if not self.has_positions:
            labels = labels.reshape(len(labels), -1)
            if labels.shape[1] == self.classes:
                ones = (labels == 1).sum(1, keepdim=True) == 1
                refuse_labels(
                    labels,
                    ~ones | (labels != 0) & (labels != 1),
                    rows,
                    "is not one-hot, as the others are. Correct it, or use "
                    f"{Option('task', 'multilabel')}.",
                )
                labels = labels.float().argmax(1, keepdim=True)
            if labels.shape[1] != 1:
                raise bad_shape(labels.shape[1:], (self.classes,), "class numbers")
            labels = labels[:, 0]
        if self.follows_tokens and not self.has_positions:
            return labels.long()
        return class_numbers(labels, self.classes, rows)

    def _aligned(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> tuple[Tensor, Tensor]:
        """The logits, and one target for each of their positions, with padding ignored."""
        logits = self.logits(values, batch)
        if targets.numel() != logits.shape[:-1].numel():
            raise bad_shape(targets.shape[1:], values.shape[1:], "a class for each position")
        targets, real = targets.reshape(logits.shape[:-1]), self._real(logits, batch)
        return logits, targets if real is None else targets.where(real, IGNORED_LABEL)

    def _real(self, logits: Tensor, batch: FeedBatch) -> Tensor | None:
        return self.unpadded(logits, batch) if logits.ndim == 3 else None

    def loss(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Tensor:
        logits, targets = self._aligned(values, targets, batch)
        return masked_mean(cross_entropies(logits, targets), targets != IGNORED_LABEL)

    def distance(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, temperature: float
    ) -> Tensor:
        found, wanted = self.logits(values, batch), self.logits(expected, batch)
        divergence = masked_mean(divergences(found, wanted, temperature), self._real(found, batch))
        if self.is_certain:
            return divergence
        # The divergence ignores a shift of all outputs, which matters unless they are logits.
        return divergence + super().distance(values, expected, batch, temperature)

    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        logits, targets = self._aligned(values, targets, batch)
        right, counted = logits.argmax(-1) == targets, targets != IGNORED_LABEL
        decisions = torch.stack([targets[counted], right[counted]], 1).cpu().double()
        statistics = {ACCURACY: row_sums(right, counted), BALANCED_ACCURACY: decisions}
        if self.untagged is not None:
            given, wanted = (counted & (x != self.untagged) for x in (logits.argmax(-1), targets))
            statistics[TAG_F1] = row_sums(right, given) + row_sums(right, wanted)
        return statistics

    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        found, wanted = self.logits(values, batch), self.logits(expected, batch)
        real = self._real(found, batch)
        choices = found.argmax(-1), wanted.argmax(-1)
        statistics = {AGREEMENT: row_sums(choices[0] == choices[1], real)}
        if self.untagged is not None:
            tagged = (choices[0] != self.untagged) | (choices[1] != self.untagged)
            tagged = tagged if real is None else tagged & real
            statistics[TAGS] = row_sums(choices[0] == choices[1], tagged)
        return statistics | {DIVERGENCE: row_sums(divergences(found, wanted), real)}

    def hits(
        self, values: Tensor, expected: Tensor, targets: Tensor | None, batch: FeedBatch
    ) -> Hits:
        if self.predicts_tokens or (self.follows_tokens and not self.has_positions):
            return {}  # A token or a place in the text is no class that a user could lose.
        found, wanted = (self.logits(x, batch).argmax(-1) for x in (values, expected))
        truth = self._aligned(values, wanted if targets is None else targets, batch)[1]
        overlaps = [class_overlaps(x, truth, self.classes) for x in (found, wanted)]
        signs = sign_hits(values, expected) if self.may_be_labels and not self.is_certain else {}
        return {CLASSES: (overlaps[0], overlaps[1])} | signs

    def changes(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Tensor:
        found, wanted = self.logits(values, batch), self.logits(expected, batch)
        return row_means(divergences(found, wanted), self._real(found, batch))

    def shown(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, name_of: Callable[[int], str]
    ) -> tuple[Shown, Shown]:
        """The class, at the position that changed most."""
        found, wanted = self.logits(values, batch), self.logits(expected, batch)
        changes, real = divergences(found, wanted), self._real(found, batch)
        position = int((changes if real is None else changes * real).argmax())

        def choice(logits: Tensor) -> str:
            chance, number = logits.flatten(0, -2)[position].softmax(0).max(0)
            place = f" at position {position}" if self.has_positions else ""
            return f"{name_of(int(number))} ({chance:.0%}){place}"

        return choice(found), choice(wanted)


def _untagged(clues: Clues) -> int | None:
    real = padding_mask(clues.batch)
    if real is None or not clues.follows_tokens or clues.values.ndim != 3 or not real.any():
        return None
    counts = clues.values.argmax(-1)[real].bincount()
    return int(counts.argmax()) if counts.max() >= _UNTAGGED_SHARE * counts.sum() else None


def _are_one_hot(clues: Clues) -> bool:
    if clues.all_labels is None or len(without_ones(clues.row_shape)) != 1:
        return False
    return clues.labels_are_among(0, 1) and bool((clues.all_labels.flatten(1).sum(1) == 1).all())


def _class_axis(clues: Clues) -> int | None:
    """The axis without which the output is shaped like the labels."""
    values = clues.values
    axes = [axis for axis in (-1, 1 - values.ndim) if values.shape[axis] > 1]
    if clues.softmax_axis is not None:
        axes = [clues.softmax_axis]
    elif not clues.follows_tokens and (foreground := find_foreground(clues)):
        axes.sort(key=lambda axis: axis != foreground.axis)
    if clues.labels is not None and not clues.labels_match:
        wanted = without_ones(clues.label_shape)
        axes = [a for a in axes if without_ones(values.movedim(a, -1).shape[1:-1]) == wanted]
    return next(iter(axes), None)
