"""Labels beside their rows, and their conversion once the task is known."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantize_tool.inputs.datasets.label_forms import FORMS, Expected, one_hot_rows, without_ones
from quantize_tool.support.batches import Batch, Data, Rows, as_batch

#: Rows checked before training when the labels cannot be had without the inputs.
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


def labels_for_task(data: Data, task: str, output_shape: tuple[int, ...], source_name: str) -> Data:
    """The data with its labels checked, and in the form that the task takes.

    `task` is a name of --task, and `output_shape` is that of one row of the main output. Labels of
    a task with no form here are left as they are.
    """
    if task not in FORMS:
        return data
    return map_labels(data, partial(FORMS[task], Expected(tuple(output_shape), source_name)))


def map_labels(data: Data, convert: _Conversion) -> Data:
    """Converts now what labels it can, so that a bad one stops the run before training."""
    if isinstance(data, LabelledRows):
        return LabelledRows(data.inputs, convert(data.labels, range(len(data))))
    labels, rows = _some_labels(data)
    if labels is None:
        return data
    convert(labels, rows)
    if isinstance(data, Rows):
        return _ConvertedRows(data, convert)
    return _ConvertedStream(data, convert)


def _some_labels(data: Data) -> tuple[Tensor | None, Sequence[int]]:
    if isinstance(data, LabelledRows):
        return data.labels, range(len(data))
    if isinstance(data, Rows):
        rows = range(0, len(data), max(1, len(data) // _SAMPLE_ROWS))
        return data.take(rows).labels, rows
    labels = next((as_batch(item).labels for item in data), None)
    return labels, range(0 if labels is None else len(labels))


def conform_labels(data: Data, output_shape: tuple[int, ...], source_name: str) -> Data:
    labels, _ = _some_labels(data)
    if labels is None:
        return data
    shape, output = tuple(labels.shape[1:]), tuple(output_shape)
    task = "segmentation" if len(output) > 2 else "classes"
    if without_ones(shape) == without_ones(output):
        is_one_hot = len(output) == 1 and output[0] > 1 and one_hot_rows(labels.flatten(1)).all()
        task = "classes" if is_one_hot else "regression"
    return labels_for_task(data, task, output, source_name)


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
