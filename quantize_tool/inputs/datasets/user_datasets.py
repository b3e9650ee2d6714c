"""Data from the user's own code: FILE.py:NAME, giving a Dataset or a DataLoader."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils import data as torch_data

from quantize_tool.inputs.datasets.class_names import index_labels
from quantize_tool.inputs.datasets.fingerprints import bytes_of, content_digest, fingerprint
from quantize_tool.inputs.datasets.labels import map_labels
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData, Split
from quantize_tool.inputs.datasets.user_batches import BatchCleaner
from quantize_tool.inputs.messages import Notify, explained
from quantize_tool.inputs.user_code import import_object
from quantize_tool.support.batches import Batch, Data, Rows, can_be_batched
from quantize_tool.support.errors import InputError
from quantize_tool.support.seeding import own_randomness

_READ_FIX = "Each item must be tensors, arrays or numbers of one shape; images need ToTensor()."


def read_user_data(spec: str, options: DataOptions, notify: Notify) -> LoadedData:
    found = import_object(spec, notify)
    value = found.value
    if callable(value):
        with explained(f"Calling {spec} failed", "It must work without arguments."):
            value = value()
    loaded = rows_from_object(value, spec, options, notify)
    facts = [spec.rpartition(":")[2], loaded.fingerprint, *map(content_digest, found.files)]
    return replace(loaded, files=found.files, fingerprint=fingerprint(facts))


def rows_from_object(
    value: Any, spec: str, options: DataOptions, notify: Notify, *, is_batched: bool = False
) -> LoadedData:
    """Read a Dataset or a DataLoader or, with `is_batched`, any collection of batches."""
    clean = BatchCleaner(options, spec, notify)
    with explained(f"Cannot read {spec}", _READ_FIX):
        data = (
            _Stream(value, clean, spec)
            if is_batched
            else _as_data(value, spec, options, clean, notify)
        )
    # Reading twice shows whether the rows are random in a way that seeding does not fix.
    samples = {_sample_digest(data, spec) for _ in range(2)}
    length = len(data) if isinstance(data, Rows) else None
    data, class_names = _in_model_order(data, value, options, spec)
    return LoadedData(
        data,
        class_names,
        fingerprint=fingerprint([length, *(samples if len(samples) == 1 else ())]),
        preprocessing=clean.preprocessing,
    )


def _in_model_order(
    data: Data, value: Any, options: DataOptions, spec: str
) -> tuple[Data, list[str] | None]:
    """The data, renumbered if it has `classes` of its own as ImageFolder does, and their names."""
    while isinstance(value, torch_data.DataLoader | torch_data.Subset):
        value = value.dataset
    classes = getattr(value, "classes", None)
    if not isinstance(classes, list) or getattr(value, "target_transform", None):
        return data, None
    names = [str(name) for name in classes]
    with suppress(*() if options.are_classes_given else (InputError,)):
        indices, ordered = index_labels(names, options, spec, lambda _: None)
        if ordered == options.class_names != names:
            return map_labels(data, partial(_renumbered, indices)), ordered
    return data, names


def _renumbered(indices: Tensor, labels: Tensor, _: Sequence[int]) -> Tensor:
    if labels.is_floating_point() or labels.numel() != len(labels):
        return labels
    inside = labels.clamp(0, len(indices) - 1)
    return indices[inside].where(inside == labels, labels)


def _as_data(
    value: Any, spec: str, options: DataOptions, clean: BatchCleaner, notify: Notify
) -> Data:
    if isinstance(value, torch_data.IterableDataset):
        value = torch_data.DataLoader(value, options.batch_size)
    if isinstance(value, torch_data.DataLoader):
        if isinstance(value.dataset, torch_data.IterableDataset) or value.batch_sampler is None:
            return _Stream(value, clean, spec)
        keys = _sampled_keys(value)
        if not can_be_batched(value.dataset, keys, value.collate_fn):
            notify(f"{spec}: the rows differ in size, so the loader's own batches are used.")
            return _Stream(value, clean, spec)
        notify(f"{spec}: using the loader's rows and collate_fn, not its batch size or order.")
        return _DatasetRows(value.dataset, keys, value.collate_fn, clean, spec)
    is_indexed = isinstance(value, Sized) and hasattr(value, "__getitem__")
    if not is_indexed or isinstance(value, tuple | dict | str):
        raise InputError(
            f"{spec} gives an object of type {type(value).__name__}. Name a Dataset that has a "
            "length, an IterableDataset, a DataLoader, or a function that returns one."
        )
    rows = _DatasetRows(value, range(len(value)), torch_data.default_collate, clean, spec)
    if can_be_batched(value, rows.keys, rows.collate):
        return rows
    if not _runs_on_each(rows, options):
        raise InputError(f"The model does not take every size of row in {spec}. {_READ_FIX}")
    notify(f"{spec}: the rows differ in size, so they are read one at a time.")
    return _Stream(
        torch_data.DataLoader(value, shuffle=options.split is Split.TRAINING), clean, spec
    )


def _runs_on_each(rows: Rows, options: DataOptions) -> bool:
    """Whether the model runs on each size of row. Only one floating-point input can be tried."""
    with own_randomness(0):
        alone = [rows.take([row]).args for row in range(0, len(rows), len(rows) // 8 + 1)]
    shapes = {tuple(args[0].shape) for args in alone if args and args[0].is_floating_point()}
    return options.accepts is not None and all(map(options.accepts, shapes))


def _sampled_keys(loader: Any) -> Sequence[Any]:
    """The keys that a loader draws. Its sampler may be all that keeps validation rows out."""
    batches = loader.batch_sampler
    if type(batches) is not torch_data.BatchSampler:
        return sorted({key for batch in batches for key in batch})
    sampler: Any = batches.sampler
    if type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is torch_data.WeightedRandomSampler:
        return [int(key) for key in sampler.weights.nonzero()]
    if isinstance(sampler, torch_data.DistributedSampler):  # Training shards the rows itself.
        return range(len(loader.dataset))
    return sorted({int(key) for key in sampler})


@dataclass
class _DatasetRows(Rows):
    dataset: Any
    keys: Sequence[Any]
    collate: Callable[[list[Any]], Any]
    clean: BatchCleaner
    spec: str
    repeatable: bool = False

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, indices: Sequence[int]) -> Batch:
        keys = [self.keys[index] for index in indices]
        with explained(f"Reading from {self.spec} failed", _READ_FIX):
            return self.clean(self.collate([self.dataset[key] for key in keys]), keys)


@dataclass(frozen=True)
class _Stream:
    loader: Iterable[Any]
    clean: BatchCleaner
    spec: str

    def __iter__(self) -> Iterator[Batch]:
        with explained(f"Reading from {self.spec} failed", _READ_FIX):
            for item in self.loader:
                yield self.clean(item)


def _sample_digest(data: Data, spec: str) -> str:
    with own_randomness(0):
        if isinstance(data, Rows):
            batch = data.take([0, len(data) // 2, len(data) - 1]) if len(data) else None
        else:
            batch = next(iter(data), None)
    if batch is None:
        raise InputError(f"{spec} gives no rows, or gives them only once. Check the dataset.")
    return hashlib.sha256(bytes_of(batch)).hexdigest()
