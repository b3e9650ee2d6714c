"""Labels beside their rows, and their conversion once the task is known."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantize_tool.inputs.datasets.source import LoadedData
from quantize_tool.support.batches import Batch, Data, Rows, as_batch

#: Rows checked before training when the labels cannot be had without the inputs.
_SAMPLE_ROWS = 64
_GROUP_ROWS = 16

#: Takes labels and their row numbers, which messages count from 0.
_Conversion = Callable[[Tensor, Sequence[int]], Tensor]


class LabelledRows(Rows):
    """Labels held apart from the inputs, so all can be checked without reading any input."""

    def __init__(self, inputs: Rows, labels: Tensor) -> None:
        self.inputs, self.labels = inputs, labels
        self.batch_limit = inputs.batch_limit

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, indices: Sequence[int]) -> Batch:
        rows = torch.as_tensor(indices, dtype=torch.int64)
        return replace(self.inputs.take(indices), labels=self.labels[rows])


@dataclass
class PairedRows(Rows):
    """Labels that are files of their own, read with the inputs."""

    inputs: Rows
    read_labels: Callable[[Sequence[int]], Tensor]
    #: If the labels of these rows suit a model, all do.
    rows_to_check: Sequence[int] = (0,)

    def __post_init__(self) -> None:
        self.batch_limit = self.inputs.batch_limit

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, indices: Sequence[int]) -> Batch:
        return replace(self.inputs.take(indices), labels=self.read_labels(indices))


def with_labels(inputs: Rows, labels: Tensor | None) -> Rows:
    return inputs if labels is None else LabelledRows(inputs, labels)


def for_scoring(loaded: LoadedData) -> Data:
    """The rows with their labels, and at their whole length."""
    if loaded.whole is None:
        return loaded.data
    labels = loaded.data.labels if isinstance(loaded.data, LabelledRows) else None
    rows = with_labels(loaded.whole, labels)
    if not loaded.long_rows:
        return rows
    usual = sorted(set(range(len(rows))) - set(loaded.long_rows))
    groups = [usual[start : start + _GROUP_ROWS] for start in range(0, len(usual), _GROUP_ROWS)]
    return _Groups(rows, [*groups, *([row] for row in loaded.long_rows)])


@dataclass(frozen=True)
class _Groups:
    rows: Rows
    groups: list[list[int]]

    def __iter__(self) -> Iterator[Batch]:
        return map(self.rows.take, self.groups)


def map_labels(data: Data, convert: _Conversion) -> Data:
    """The data with converted labels. Some are converted now, so that a bad one stops the run."""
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
    if isinstance(data, Rows):
        spaced = range(0, len(data), max(1, len(data) // _SAMPLE_ROWS))
        rows = data.rows_to_check if isinstance(data, PairedRows) else spaced
        return data.take(rows).labels, rows
    labels = next((as_batch(item).labels for item in data), None)
    return labels, range(0 if labels is None else len(labels))


def _converted(batch: Batch, convert: _Conversion, rows: Sequence[int]) -> Batch:
    return batch if batch.labels is None else replace(batch, labels=convert(batch.labels, rows))


class _ConvertedRows(Rows):
    def __init__(self, source: Rows, convert: _Conversion) -> None:
        self._source, self._convert = source, convert
        self.repeatable, self.batch_limit = source.repeatable, source.batch_limit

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
