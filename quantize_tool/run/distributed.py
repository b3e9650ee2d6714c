"""Several processes under torchrun. Every function also works for a single one."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_group_numbers = itertools.count()


def _active() -> bool:
    return dist.is_available() and dist.is_initialized()


def _launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return dist.get_rank() if _active() else 0


def world_size() -> int:
    return dist.get_world_size() if _active() else 1


def choose_device(name: str) -> torch.device:
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    # Processes cannot exchange tensors that are on an Apple GPU.
    is_shared_run = _launched_processes() > 1
    if name == "auto":
        usable = present | {"mps": present["mps"] and not is_shared_run}
        name = next(kind for kind, found in usable.items() if found)
    if name not in present:
        raise InputError(f"Unknown device '{name}'. Choose from auto, cpu, cuda, mps.")
    if not present[name]:
        raise InputError(f"PyTorch finds no {name} device here. Use {Option('device', 'cpu')}.")
    if name == "mps" and is_shared_run:
        raise InputError(
            f"Several processes cannot train on mps. Start one, or use {Option('device', 'cpu')}."
        )
    if name != "cuda":
        return torch.device(name)
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    # Every process refuses, and not just those left without a GPU.
    processes = max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if processes > count:
        raise InputError(
            f"Each of the {processes} processes on this machine needs a GPU of its own, and "
            f"PyTorch finds {count}. Start at most {count}, or use {Option('device', 'cpu')}."
        )
    return torch.device(name, index)


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    """The launcher's store, this process's rank, and the number of processes."""
    store, own_rank, processes = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    return store, own_rank, processes


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the group that torchrun describes in the environment, if there is one."""
    if _launched_processes() == 1 or _active():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, own_rank, processes = _rendezvous()
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        # A later group, ours or the user's, would hang on the addresses that this one leaves.
        store=dist.PrefixStore(f"quantize-tool/{next(_group_numbers)}", store),  # type: ignore[attr-defined]
        rank=own_rank,
        world_size=processes,
    )
    try:
        yield
    finally:
        dist.destroy_process_group()


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Give every process the first one's values."""
    for tensor in tensors if _active() else ():
        dist.broadcast(tensor.detach(), 0)


def largest(values: Sequence[float]) -> list[float]:
    """Each value's maximum over the processes, so that all take the same decision."""
    if not _active():
        return list(values)
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    merged = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(merged, dist.ReduceOp.MAX)
    return [float(value) for value in merged]


def from_first(value: Any) -> Any:
    """The first process's value. Only it reads and writes files, so nodes need share no disk."""
    holder = [value]
    if _active():
        dist.broadcast_object_list(holder, 0)
    return holder[0]
