"""Settle whether labels are classes or regression targets, once the model's output is known."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL, Batch, Data, Rows, as_batch
from quantize_tool.support.errors import InputError

#: Rows read to decide the task when the labels cannot be had without the inputs.
_SAMPLE_ROWS = 64

#: Takes labels and their row numbers, which messages count from 0.
_Conversion = Callable[[Tensor, Sequence[int]], Tensor]


class LabelledRows(Rows):
    """Labels held apart from the inputs, so all can be checked without reading any input."""

    def __init__(self, inputs: Rows, labels: Tensor) -> None:
        self.inputs, self.labels = inputs, labels

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, indices: Sequence[int]) -> Batch:
        rows = torch.as_tensor(indices, dtype=torch.int64)
        return replace(self.inputs.take(indices), labels=self.labels[rows])


def with_labels(inputs: Rows, labels: Tensor | None) -> Rows:
    return inputs if labels is None else LabelledRows(inputs, labels)


def conform_labels(data: Data, output_shape: tuple[int, ...], source_name: str) -> Data:
    """Give int64 class indices, or float32 targets shaped like one row of the output."""
    output_shape = tuple(output_shape)
    if isinstance(data, LabelledRows):
        convert = _choose(data.labels, output_shape, source_name)
        return LabelledRows(data.inputs, convert(data.labels, range(len(data))))
    if isinstance(data, Rows):
        rows = range(0, len(data), max(1, len(data) // _SAMPLE_ROWS))
        labels = data.take(rows).labels
    else:
        labels = next((as_batch(item).labels for item in data), None)
        rows = range(0 if labels is None else len(labels))
    if labels is None:
        return data
    convert = _choose(labels, output_shape, source_name)
    convert(labels, rows)  # Fail now rather than during training.
    if isinstance(data, Rows):
        return _ConvertedRows(data, convert)
    return _ConvertedStream(data, convert)


def _choose(labels: Tensor, output: tuple[int, ...], source: str) -> _Conversion:
    shape = tuple(labels.shape[1:])
    if _without_ones(shape) == _without_ones(output):
        if len(output) == 1 and output[0] > 1 and _is_one_hot(labels.flatten(1)):
            return lambda values, rows: _from_one_hot(values.flatten(1), rows, source)
        return lambda values, _rows: values.float().reshape(len(values), *output)
    if len(output) == 1 and not _without_ones(shape):
        return lambda values, rows: _as_classes(values.reshape(-1), rows, output[0], source)
    if len(output) > 1 and _without_ones(shape) == _without_ones(output[1:]):  # For each pixel.
        return lambda values, rows: _as_classes(
            values.reshape(len(values), *output[1:]), rows, output[0], source
        )
    if len(output) == 2 and len(shape) == 1 and shape != (1,):  # For each token, at any length.
        return lambda values, rows: _as_classes(values, rows, output[1], source)
    raise InputError(
        f"Each label in {source} has shape {shape}, which does not fit the model's output of "
        f"shape {output}. Give class indices or targets shaped like the output, or leave the "
        "labels out (for a table, --label-column none)."
    )


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _one_hot_rows(labels: Tensor) -> Tensor:
    return ((labels == 0) | (labels == 1)).all(1) & (labels.sum(1) == 1)


def _is_one_hot(labels: Tensor) -> bool:
    return bool(_one_hot_rows(labels).all())


def _from_one_hot(labels: Tensor, rows: Sequence[int], source: str) -> Tensor:
    if not _is_one_hot(labels):
        row = rows[int((~_one_hot_rows(labels)).nonzero()[0])]
        raise InputError(
            f"The label of row {row} in {source} is not one-hot, as the others are. Correct it."
        )
    return labels.float().argmax(1)


def _as_classes(labels: Tensor, rows: Sequence[int], classes: int, source: str) -> Tensor:
    indices = labels.long()
    valid = (indices >= 0) & (indices < classes)
    if labels.dim() > 1:
        valid |= indices == IGNORED_LABEL
    valid &= indices == labels
    if not valid.all():
        position = tuple((~valid).nonzero()[0].tolist())
        from_one = labels.min() >= 1 and labels.max() == classes
        raise InputError(
            f"Row {rows[position[0]]} of {source} has the label {labels[position].item():g}, but "
            f"the model's {classes} classes are the whole numbers 0 to {classes - 1}. "
            + ("Subtract 1 from the labels." if from_one else "Check the labels and the model.")
        )
    return indices


def _converted(batch: Batch, convert: _Conversion, rows: Sequence[int]) -> Batch:
    return batch if batch.labels is None else replace(batch, labels=convert(batch.labels, rows))


class _ConvertedRows(Rows):
    def __init__(self, source: Rows, convert: _Conversion) -> None:
        self._source, self._convert = source, convert
        self.repeatable = source.repeatable

    def __len__(self) -> int:
        return len(self._source)

    def take(self, indices: Sequence[int]) -> Batch:
        return _converted(self._source.take(indices), self._convert, indices)


@dataclass(frozen=True)
class _ConvertedStream:
    source: Iterable[Any]
    convert: _Conversion

    def __iter__(self) -> Iterator[Batch]:
        start = 0
        for batch in map(as_batch, self.source):
            yield _converted(batch, self.convert, range(start, start + len(batch)))
            start += len(batch)
