"""Loaders that already give each process its own share of the rows."""

from typing import Any

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from quantize_tool.run import distributed
from quantize_tool.support.batches import Data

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
    """Such a sampler repeats its order until it is told the epoch."""
    for part in () if shard is None else (shard, *_samplers(shard)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
