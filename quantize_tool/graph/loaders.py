"""What lies behind a user's DataLoader: its rows, and each process's share of them."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import (
    DataLoader,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from quantize_tool.run import distributed
from quantize_tool.support.batches import (
    Batch,
    Data,
    Rows,
    as_batch,
    can_be_batched,
)

#: What torch's and timm's samplers, and accelerate's, call the number of shares.
_SHARE_COUNTS = ("num_replicas", "num_processes")


def _samplers(loader: DataLoader[Any]) -> list[Any]:
    return [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def whole_and_shard(data: Data) -> tuple[Data, DataLoader[Any] | None]:
    """All the rows, to calibrate and score on, and this process's own loader if it has one."""
    if not isinstance(data, DataLoader):
        return data, None
    counts = {getattr(s, name, 1) for s in _samplers(data) for name in _SHARE_COUNTS} - {1}
    if not counts:
        return data, None
    shuffles = any(getattr(sampler, "shuffle", False) for sampler in _samplers(data))
    rows: Any = data.dataset
    whole = DataLoader(
        rows,
        data.batch_size or getattr(data.batch_sampler, "batch_size", None),
        sampler=RandomSampler(rows) if shuffles else SequentialSampler(rows),
        collate_fn=data.collate_fn,
        num_workers=data.num_workers,
        worker_init_fn=data.worker_init_fn,
    )
    # Shares for another number of processes would leave rows out.
    return whole, data if counts == {distributed.world_size()} else None


def start_epoch(shard: DataLoader[Any] | None, epoch: int) -> None:
    """Tell a shard's samplers the epoch, without which they repeat their order."""
    for part in () if shard is None else (shard, *_samplers(shard)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


class LoaderRows(Rows):
    """The rows behind a plain DataLoader, so that some can be held out."""

    def __init__(self, loader: DataLoader[Any], input_count: int) -> None:
        self._loader, self._input_count = loader, input_count
        self.repeatable = (
            type(loader.dataset) is TensorDataset and loader.collate_fn is default_collate
        )

    @staticmethod
    def fits(data: Any) -> bool:
        """Whether it is a plain loader. One with the user's own sampler or workers is kept."""
        if type(data) is not DataLoader or data.batch_size is None or data.num_workers:
            return False
        is_plain = type(data.sampler) in (RandomSampler, SequentialSampler)
        if not is_plain or len(data.sampler) != len(data.dataset):  # type: ignore[arg-type]
            return False
        keys = range(len(data.dataset))  # type: ignore[arg-type]
        return can_be_batched(data.dataset, keys, data.collate_fn)

    def __len__(self) -> int:
        return len(self._loader.dataset)  # type: ignore[arg-type]

    def take(self, indices: Sequence[int]) -> Batch:
        items = [self._loader.dataset[index] for index in indices]
        return as_batch(self._loader.collate_fn(items), self._input_count)
