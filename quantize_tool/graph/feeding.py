"""Batches for one model: on its device, under its input names, in a repeatable order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.data import (
    Dataset,
    IterableDataset,
)

from quantize_tool.capture.signature import Feed
from quantize_tool.graph import bundles
from quantize_tool.graph.loaders import start_epoch, whole_and_shard
from quantize_tool.graph.model import QuantizedModel, check_feed, device_of
from quantize_tool.run import distributed
from quantize_tool.run.run import Run
from quantize_tool.support.batches import (
    PADDING_MASK,
    Batch,
    Data,
    FeedBatch,
    Rows,
    SubsetRows,
    in_order,
    rows_at_once,
)
from quantize_tool.support.errors import InputError
from quantize_tool.support.groups import packed, runs
from quantize_tool.support.seeding import own_randomness, random_order, seed_everything, seed_for

#: Batches whose rows are sorted by length among themselves.
_POOL = 16
#: A batch of longer texts is split, so that it takes no more memory than one of this length.
_USUAL_TOKENS = 128


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device, in a form that the device has and that autograd takes."""
    if device.type == "mps" and tensor.dtype == torch.float64:
        tensor = tensor.float()
    return tensor.to(device, copy=tensor.is_inference())


class Feeder:
    def __init__(self, model: QuantizedModel, data: Data, batch_size: int) -> None:
        if isinstance(data, Iterator):
            raise InputError("The data can be read only once. Pass a DataLoader or a list.")
        if isinstance(data, Tensor | Dataset) and not isinstance(data, IterableDataset):
            raise InputError("The data is not in batches. Wrap it in a torch DataLoader.")
        self.model, self.batch_size = model, rows_at_once(data, batch_size)
        self.data, self._shard = whole_and_shard(data)
        self.device = device_of(model)
        self._specs = model.quantization.interface.inputs

    def with_data(self, data: Data) -> "Feeder":
        return Feeder(self.model, data, self.batch_size)

    def _feed(self, batch: Batch) -> Feed:
        signature = self.model.quantization.interface.signature
        # Synthetic rows are named after the flat inputs, which nested arguments are not.
        if not batch.args and batch.kwargs.keys() == set(signature.names):
            return {name: batch.kwargs[name] for name in signature.names}
        return signature.feed(batch)

    def sample(self, batch: Batch, rows: Sequence[int] = ()) -> FeedBatch:
        interface, feed, labels = self.model.quantization.interface, self._feed(batch), batch.labels
        feed |= {name: feed[name].movedim(0, 1).contiguous() for name in self._transposed}
        check_feed(self.model, feed)
        for spec in self._specs:
            dtype = getattr(torch, spec.dtype)
            if feed[spec.name].is_floating_point() != dtype.is_floating_point:
                raise InputError(
                    f"Input {spec.name} is {feed[spec.name].dtype} in the data, but the model "
                    f"takes {dtype}. Convert the data."
                )
            feed[spec.name] = on_device(feed[spec.name].to(dtype), self.device)
        if labels is not None:
            is_sequence_first = next(iter(interface.output_batch_axes.values()), 0) == 1
            if self._transposed and is_sequence_first and labels.ndim > 1:
                labels = labels.movedim(0, 1)
            labels = on_device(labels, self.device)
        return FeedBatch(feed, labels, rows, interface.rows_in(feed), batch.origins)

    @cached_property
    def _transposed(self) -> list[str]:
        """The inputs whose rows come on the first axis, while the model has them on the second."""
        axes = self.model.quantization.interface.batch_axes
        if not (any(axes.values()) and isinstance(self.data, Rows) and len(self.data)):
            return []
        with own_randomness(0):
            feeds = {count: self._feed(self.data.take([0] * count)) for count in (2, 3)}
        return [
            name
            for name, axis in axes.items()
            if axis and all(x[name].ndim > 1 and len(x[name]) == n for n, x in feeds.items())
        ]

    def __iter__(self) -> Iterator[FeedBatch]:
        if not isinstance(self.data, Rows):
            yield from map(self.sample, in_order(self.data, self.batch_size, len(self._specs)))
            return
        for rows in packed(self._groups or [range(len(self.data))], self.batch_size):
            yield from self._in_parts(self.data, rows)

    @cached_property
    def _groups(self) -> list[range] | None:
        """The rows of each group, if any group has several."""
        if not isinstance(self.data, Rows) or self.data.groups is None:
            return None
        groups = runs(self.data.groups)
        return groups if len(groups) < len(self.data) else None

    def _in_parts(self, data: Rows, rows: range) -> Iterator[FeedBatch]:
        batch = data.take(rows)
        tokens = batch.kwargs["input_ids"].numel() if "input_ids" in batch.kwargs else 0
        if len(rows) > 1 and tokens > self.batch_size * _USUAL_TOKENS:
            starts = [group.start for group in runs(x.group for x in batch.origins)[1:]]
            cut = min(starts, key=lambda at: abs(at - len(rows) // 2), default=len(rows) // 2)
            yield from self._in_parts(data, rows[:cut])
            yield from self._in_parts(data, rows[cut:])
        else:
            yield self.sample(batch)

    @cached_property
    def first(self) -> FeedBatch:
        found = next(iter(self), None)
        if found is None:
            raise InputError("The data has no rows. Give at least one batch.")
        return found

    @cached_property
    def batches_per_epoch(self) -> int:
        """Each process's count. Spare rows are shared among the batches, so that none is tiny."""
        if isinstance(self.data, Rows):
            return max(1, len(self.data) // (self.batch_size * distributed.world_size()))
        if self._shard is not None:
            return len(self._shard)
        try:
            count = len(self.data)  # type: ignore[arg-type]
        except TypeError:
            count = sum(1 for _ in self.data)
        return max(1, count // distributed.world_size())

    @property
    def row_count(self) -> int:
        """The number of rows: exact for `Rows`, an estimate for a loader."""
        if isinstance(self.data, Rows):
            return len(self.data)
        return self.batches_per_epoch * distributed.world_size() * len(self.first)

    def shuffled(self, seed: int, start: int = 0) -> Iterator[FeedBatch]:
        """This process's batches, epoch after epoch, from batch number `start`."""
        first_epoch, skip = divmod(start, self.batches_per_epoch)
        for epoch in itertools.count(first_epoch):
            start_epoch(self._shard, epoch)
            yield from self._epoch(seed_for(seed, epoch), skip if epoch == first_epoch else 0)

    def _epoch(self, seed: int, skip: int, shard: bool = True) -> Iterator[FeedBatch]:
        rank, ranks = (distributed.rank(), distributed.world_size()) if shard else (0, 1)
        count = self.batches_per_epoch
        if isinstance(self.data, Rows):
            if self._groups:
                dealt = self._batches_of_groups(self._groups, rank, ranks, seed)
            else:
                order = random_order(len(self.data), seed)
                dealt = self._batches(order[rank % len(order) :: ranks], count, seed)
            for number, rows in list(enumerate(dealt))[skip:]:
                seed_everything(seed_for(seed, number, rank))
                yield self.sample(self.data.take(rows.tolist()), rows.tolist())
            return
        seed_everything(seed)
        data: Data = self.data
        stream: tuple[int, ...] = ()
        if shard and self._shard is not None:
            data, stream, rank, ranks = self._shard, (rank,), 0, 1
        batches = in_order(data, self.batch_size, len(self._specs))
        for number in range(count * ranks) if shard else itertools.count():
            seed_everything(seed_for(seed, number, *stream))
            batch = next(batches, None)
            if batch is None and not shard:
                return
            if batch is None:
                raise InputError("The loader gave fewer batches than its length says. Correct it.")
            if number % ranks == rank and number // ranks >= skip:
                yield self.sample(batch)

    def _batches(self, rows: Tensor, count: int, seed: int) -> list[Tensor]:
        """The rows in `count` batches. Texts of like length go together, which saves padding."""
        batches = list(rows.tensor_split(count))
        if self._lengths is None:
            return batches
        pools = [batches[start : start + _POOL] for start in range(0, count, _POOL)]
        batches = []
        for pool in pools:
            pooled = torch.cat(pool)
            batches += pooled[self._lengths[pooled].argsort(stable=True)].tensor_split(len(pool))
        order = random_order(count, seed)
        return [batches[index] for index in order]

    def _batches_of_groups(
        self, groups: list[range], rank: int, ranks: int, seed: int
    ) -> list[Tensor]:
        count, every = (
            self.batches_per_epoch,
            bundles.shuffled_bundles(groups, self.batch_size, seed),
        )
        share = every[rank % len(every) :: ranks]
        if self._lengths is not None:
            share = bundles.by_length(share, self._lengths, -(-count // _POOL))
        batches = bundles.in_batches(share, count)
        return [batches[index] for index in random_order(count, seed)]

    @cached_property
    def _lengths(self) -> Tensor | None:
        is_text = any(spec.name == PADDING_MASK and len(spec.shape) == 2 for spec in self._specs)
        if not (is_text and isinstance(self.data, Rows) and self.data.repeatable):
            return None
        return torch.cat([sample.feed[PADDING_MASK].sum(1).cpu() for sample in self])

    def draw(self, rows: int, seed: int) -> Iterator[FeedBatch]:
        """About `rows` rows from all over the data, the same in every process."""
        if isinstance(self.data, Rows):
            seed_everything(seed)
            yield from first_rows(self.subset(rows, seed), rows)
        else:
            yield from first_rows(self._epoch(seed_for(seed, "some"), 0, shard=False), rows)

    def subset(self, rows: int, seed: int) -> "Feeder":
        """A feeder of at most `rows` random rows, for data with random access."""
        assert isinstance(self.data, Rows)
        if self._groups:
            order = torch.cat(bundles.shuffled_bundles(self._groups, self.batch_size, seed))
        else:
            order = random_order(len(self.data), seed)
        return self.with_data(SubsetRows(self.data, order[:rows].tolist()))


def hold_out(data: Data, seed: int) -> tuple[Data, Data | None]:
    """The rows to train on, and those on which to choose the best epoch, if any can be spared."""
    if isinstance(data, list | tuple) and len(data) >= 4:
        spare = max(1, len(data) // 20)
        return data[:-spare], data[-spare:]
    if not isinstance(data, Rows) or len(data) < 100:
        return data, None
    groups = None if data.groups is None else runs(data.groups)
    order = random_order(len(groups or data), seed).tolist()
    if not (count := min(max(len(order) // 20, 10), 1000, len(order) // 4)):
        return data, None
    kept, held = (
        SubsetRows(data, [row for number in part for row in groups[number]] if groups else part)
        for part in (order[count:], sorted(order[:count]))
    )
    return kept, held


def first_rows(
    batches: Iterable[FeedBatch], rows: float, run: Run | None = None
) -> Iterator[FeedBatch]:
    """Yield batches until `rows` or the run's deadline is reached, and always the first."""
    for batch in batches:
        yield batch
        if (rows := rows - len(batch)) <= 0 or (run and run.is_late):
            return
