"""The form of each task's labels, and the ways in which people store them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL
from quantize_tool.support.errors import InputError

#: What masks of 8 bits hold where a pixel has no class.
VOID_PIXEL = 255


@dataclass(frozen=True)
class Expected:
    #: The shape of one row of the model's main output.
    output: tuple[int, ...]
    source: str

    def misfit(self, labels: Tensor, wanted: str) -> InputError:
        return InputError(
            f"Each label in {self.source} has shape {tuple(labels.shape[1:])}, which does not fit "
            f"the model's output of shape {self.output}. Give {wanted}, set another --task, or "
            "leave the labels out (for a table, --label-column none)."
        )

    def bad_label(self, labels: Tensor, valid: Tensor, rows: Sequence[int], but: str) -> InputError:
        position = tuple((~valid).nonzero()[0].tolist())
        return InputError(
            f"Row {rows[position[0]]} of {self.source} has the label "
            f"{labels[position].item():g}, but {but}"
        )


def without_ones(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def one_hot_rows(labels: Tensor) -> Tensor:
    return ((labels == 0) | (labels == 1)).all(1) & (labels.sum(1) == 1)


def _classes(expected: Expected, labels: Tensor, rows: Sequence[int]) -> Tensor:
    shape, output = without_ones(labels.shape[1:]), without_ones(expected.output)
    if len(expected.output) == 2 and labels.dim() == 2 and shape:  # For each token, at any length.
        return _indices(expected, labels, rows, expected.output[1])
    if len(output) <= 1 and not shape:
        return _indices(expected, labels.reshape(-1), rows, output[0] if output else 2)
    if len(output) != 1 or shape != output:
        raise expected.misfit(labels, "a class index or a one-hot row")
    is_one_hot = one_hot_rows(labels.flatten(1))
    if not is_one_hot.all():
        raise InputError(
            f"The label of row {rows[int((~is_one_hot).nonzero()[0])]} in {expected.source} is not "
            "one-hot. Correct it, or set --task multilabel or regression."
        )
    return labels.flatten(1).float().argmax(1)


def _multilabel(expected: Expected, labels: Tensor, rows: Sequence[int]) -> Tensor:
    output = without_ones(expected.output)
    if len(output) == 1 and not without_ones(labels.shape[1:]):  # Each row has just one class.
        indices = _indices(expected, labels.reshape(-1), rows, output[0])
        labels = torch.nn.functional.one_hot(indices, output[0])
    flags = _regression(expected, labels, rows)
    if not (valid := (flags >= 0) & (flags <= 1)).all():
        raise expected.bad_label(flags, valid, rows, "each must be 0 or 1. Check it, and --task.")
    return flags


def _regression(expected: Expected, labels: Tensor, _rows: Sequence[int]) -> Tensor:
    if without_ones(labels.shape[1:]) != without_ones(expected.output):
        raise expected.misfit(labels, "targets shaped like the output")
    return labels.float().reshape(len(labels), *expected.output)


def _segmentation(expected: Expected, labels: Tensor, rows: Sequence[int]) -> Tensor:
    """Masks keep their size, which need not be that of the logits."""
    output = expected.output
    if (
        len(output) == 2
        and without_ones(labels.shape[1:]) == without_ones(output)
        and output[0] > 1
    ):
        output = (1, *output)  # One logit for each pixel, with no axis for it.
    if not output:
        raise expected.misfit(labels, "a model with an output for each pixel")
    classes = max(output[0], 2)
    if labels.dim() == len(output) + 1:
        if labels.shape[1] == 1 or labels.shape[-1] == 1:
            labels = labels.squeeze(1 if labels.shape[1] == 1 else -1)
        elif labels.shape[1] == classes and one_hot_rows(labels).all():
            labels = labels.float().argmax(1)
    if labels.dim() != len(output) or labels.dim() < 2:
        raise expected.misfit(labels, "masks with a class index for each pixel")
    if classes <= VOID_PIXEL:
        labels = labels if labels.is_floating_point() else labels.long()
        labels = labels.masked_fill(labels == VOID_PIXEL, IGNORED_LABEL)
    return _indices(expected, labels, rows, classes)


def _language_model(expected: Expected, labels: Tensor, rows: Sequence[int]) -> Tensor:
    if len(expected.output) != 2 or labels.dim() != 2:
        raise expected.misfit(labels, "a token ID for each position")
    return _indices(expected, labels, rows, expected.output[1])


def _indices(expected: Expected, labels: Tensor, rows: Sequence[int], classes: int) -> Tensor:
    indices = labels.long()
    valid = (indices >= 0) & (indices < classes)
    if labels.dim() > 1:
        valid |= indices == IGNORED_LABEL
    valid &= indices == labels
    if not valid.all():
        from_one = labels.min() >= 1 and labels.max() == classes
        fix = "Subtract 1 from the labels." if from_one else "Check the labels and the model."
        but = f"the model's {classes} classes are the whole numbers 0 to {classes - 1}. {fix}"
        raise expected.bad_label(labels, valid, rows, but)
    return indices


#: Each takes labels and their row numbers, which messages count from 0.
FORMS: dict[str, Callable[[Expected, Tensor, Sequence[int]], Tensor]] = {
    "classes": _classes,
    "multilabel": _multilabel,
    "regression": _regression,
    "segmentation": _segmentation,
    "language-model": _language_model,
}
