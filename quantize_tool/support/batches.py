"""The form in which data passes from readers to training and scoring."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quantize_tool.support.errors import InputError
from quantize_tool.support.groups import Origin, runs
from quantize_tool.support.seeding import own_randomness

LABEL_KEYS = ("labels", "label", "y", "target", "targets")
#: What PyTorch's cross-entropy skips, in labels for each token or pixel.
IGNORED_LABEL = -100
#: The input by which Hugging Face models tell tokens from padding.
PADDING_MASK = "attention_mask"


@dataclass(frozen=True)
class Batch:
    """Arguments for `model(*args, **kwargs)`, with rows on the first axis of each.

    Integer labels are class indices; floating-point labels are regression targets.
    """

    args: tuple[Tensor, ...] = ()
    kwargs: Mapping[str, Tensor] = field(default_factory=dict)
    labels: Tensor | None = None
    #: One for each row, where a task needs the user's text.
    origins: Sequence[Origin] = ()

    def __len__(self) -> int:
        return len((*self.args, *self.kwargs.values())[0])

    def select(self, rows: Tensor | slice) -> "Batch":
        return Batch(
            tuple(tensor[rows] for tensor in self.args),
            {name: tensor[rows] for name, tensor in self.kwargs.items()},
            None if self.labels is None else self.labels[rows],
            [self.origins[row] for row in torch.arange(len(self))[rows]] if self.origins else (),
        )


@dataclass(frozen=True)
class FeedBatch:
    """A batch under the model's input names, on its device."""

    feed: dict[str, Tensor]
    labels: Tensor | None
    #: The rows' numbers, where the data has any.
    rows: Sequence[int] = ()
    #: How many rows there are, where the first input's first axis may not tell.
    count: int | None = None
    origins: Sequence[Origin] = ()

    def __len__(self) -> int:
        return self.count or len(next(iter(self.feed.values())))


class Rows(ABC):
    """Data with random access, so that it can be shuffled, split, sharded and resumed."""

    #: False when reading a row twice may give two different tensors, as with augmentation.
    repeatable: bool = True
    #: The most rows that can be taken at once, where they differ in size or are very large.
    batch_limit: int | None = None
    #: Each row's `Origin.group`. Batches and subsets keep the rows of a group together.
    groups: Sequence[int] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: Sequence[int]) -> Batch: ...

    def in_source(self) -> tuple["Rows", Sequence[int]]:
        """The rows that these are a subset of, and their numbers there."""
        return self, range(len(self))


class TensorRows(Rows):
    """Rows held in memory."""

    def __init__(self, everything: Batch) -> None:
        self._everything = everything

    def __len__(self) -> int:
        return len(self._everything)

    def take(self, indices: Sequence[int]) -> Batch:
        return self._everything.select(torch.as_tensor(indices, dtype=torch.int64))


class SubsetRows(Rows):
    def __init__(self, source: Rows, indices: Sequence[int]) -> None:
        self._source, self._indices = source, indices
        self.repeatable, self.batch_limit = source.repeatable, source.batch_limit
        if source.groups is not None:
            self.groups = [source.groups[index] for index in indices]

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, indices: Sequence[int]) -> Batch:
        return self._source.take([self._indices[index] for index in indices])

    def in_source(self) -> tuple[Rows, Sequence[int]]:
        source, numbers = self._source.in_source()
        return source, [numbers[index] for index in self._indices]


def spaced_rows(data: Rows, most: int) -> Rows:
    """Rows from all over the data, in whole groups: about `most` at most."""
    step = -(-len(data) // most)
    if data.groups is None:
        return SubsetRows(data, range(0, len(data), step))
    return SubsetRows(data, [row for group in runs(data.groups)[::step] for row in group])


#: Rows, or batches that can only be read in order, again and again (a DataLoader, say).
Data = Rows | Iterable[Any]


def rows_at_once(data: Data, wanted: int) -> int:
    return min(wanted, data.batch_limit or wanted) if isinstance(data, Rows) else wanted


def as_batch(item: Any, input_count: int = 1) -> Batch:
    """Read one item of a user's loader: inputs, or inputs followed by labels."""
    if isinstance(item, Batch):
        return item
    if isinstance(item, Tensor):
        return Batch((item,))
    if isinstance(item, Mapping):
        label_key = next((key for key in LABEL_KEYS if key in item), None)
        inputs = {name: value for name, value in item.items() if name != label_key}
        if inputs and all(isinstance(value, Tensor) for value in inputs.values()):
            return Batch((), inputs, item[label_key] if label_key else None)
    elif isinstance(item, Sequence) and item:
        if all(isinstance(value, Tensor) for value in item):
            if len(item) <= input_count + 1:
                labels = item[input_count] if len(item) > input_count else None
                return Batch(tuple(item[:input_count]), {}, labels)
        elif len(item) == 1 and not isinstance(item[0], str):
            return as_batch(item[0], input_count)
        elif len(item) == 2 and isinstance(item[1], Tensor) and not isinstance(item[0], str):
            inner = as_batch(item[0], input_count)
            return Batch(inner.args, inner.kwargs, item[1])
    raise InputError(
        f"Cannot read a batch of type {type(item).__name__} for a model with {input_count} "
        "input(s). Yield a tensor, (inputs, labels), or a dict of tensors named after the "
        "forward arguments, with an optional 'labels'."
    )


def in_order(data: Data, batch_size: int, input_count: int = 1) -> Iterator[Batch]:
    """One pass over the data. A loader keeps its own batch size."""
    if isinstance(data, Rows):
        batch_size = rows_at_once(data, batch_size)
        for start in range(0, len(data), batch_size):
            yield data.take(range(start, min(start + batch_size, len(data))))
    else:
        for item in data:
            yield as_batch(item, input_count)


def can_be_batched(dataset: Any, keys: Sequence[Any], collate: Callable[[list[Any]], Any]) -> bool:
    """False if rows from all over a dataset can each be collated alone, but not together."""
    with own_randomness(0):
        items = [dataset[key] for key in keys[:: len(keys) // 32 + 1]]
        try:
            return not items or collate(items) is not None
        except (RuntimeError, ValueError):
            collate(items[:1])
            return False
