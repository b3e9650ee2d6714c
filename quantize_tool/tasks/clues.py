"""What a sample of the float model's work shows about one of its outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from quantize_tool.support.batches import PADDING_MASK, FeedBatch


def padding_mask(batch: FeedBatch) -> Tensor | None:
    """True at the real tokens of the sequence that the outputs follow."""
    mask = batch.feed.get(f"decoder_{PADDING_MASK}", batch.feed.get(PADDING_MASK))
    return mask != 0 if mask is not None and mask.ndim == 2 else None


def token_spans(batch: FeedBatch, tokens: int) -> Tensor:
    """[rows, tokens, (start, end)] of the characters in each row's text; -1 for other tokens."""
    spans = torch.full((len(batch), tokens, 2), -1)
    for row, origin in zip(spans, batch.origins, strict=True):
        assert origin.spans is not None
        row[: len(origin.spans)] = torch.from_numpy(origin.spans)
    return spans


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


@dataclass(frozen=True)
class Clues:
    """One output on a sample. Every tensor but those of `batch` has its rows on the first axis."""

    name: str
    values: Tensor
    batch: FeedBatch
    inputs: dict[str, Tensor]
    #: The batch's labels, and as many of the data's as are at hand.
    labels: Tensor | None
    all_labels: Tensor | None
    #: The output's last operator, such as "sigmoid", passing over those that only move values.
    last_step: str
    #: The rows of each embedding table.
    table_sizes: frozenset[int]
    #: This output for other `inputs`.
    run: Callable[[dict[str, Tensor]], Tensor]
    #: A sentence encoder's own step from (token states, mask) to one vector a row.
    pooling: nn.Module | None = None
    is_untrained: bool = False
    #: Those of all the model's floating-point outputs.
    output_names: tuple[str, ...] = ()

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape[1:])

    @property
    def label_shape(self) -> tuple[int, ...]:
        return () if self.labels is None else tuple(self.labels.shape[1:])

    @property
    def first_input(self) -> Tensor:
        return next(iter(self.inputs.values()))

    def is_named(self, *words: str) -> bool:
        return any(word in self.name.lower() for word in words)

    @property
    def follows_tokens(self) -> bool:
        """Whether the second axis is that of a padded text."""
        mask = padding_mask(self.batch)
        has_axis = self.values.ndim > 2 or self.name in ("start_logits", "end_logits")
        return mask is not None and has_axis and mask.shape == self.values.shape[:2]

    @cached_property
    def softmax_axis(self) -> int | None:
        """The axis, counted from the end, along which values are probabilities or their logs."""
        chances = self.values.exp() if self.values.max() <= 0 else self.values
        for axis in (-1, 1 - self.values.ndim) if self.values.ndim > 1 else ():
            is_whole = (chances.sum(axis) - 1).abs().max() < 1e-3
            if chances.shape[axis] > 1 and chances.min() >= 0 and is_whole:
                return axis
        return None

    @property
    def gives_probabilities(self) -> bool:
        is_softmax = self.softmax_axis is not None and bool(self.values.max() > 0)
        return is_softmax or self.last_step == "sigmoid"

    @property
    def looks_like_logits(self) -> bool:
        """Whether values are as large as confident logits, far beyond normalised signals."""
        return bool(self.values.abs().median() > 2 and self.values.min() < -2)

    @property
    def labels_match(self) -> bool:
        """Whether there is one label for each value."""
        same = without_ones(self.label_shape) == without_ones(self.row_shape)
        return self.labels is not None and same

    @property
    def has_whole_labels(self) -> bool:
        labels = self.all_labels
        return labels is not None and bool((labels == labels.long()).all())

    def labels_are_among(self, *values: int) -> bool:
        labels = self.all_labels
        if labels is None:
            return False
        return bool(torch.isin(labels.float(), torch.tensor(values, dtype=torch.float32)).all())

    @property
    def has_yes_or_no_labels(self) -> bool:
        """Whether labels are 0 and 1, and no regression's, whose output would stay near them."""
        if self.all_labels is None or not self.labels_are_among(0, 1):
            return False
        strays = bool(self.values.min() < -0.5 or self.values.max() > 1.5)
        return strays or self.gives_probabilities or not self.all_labels.is_floating_point()
