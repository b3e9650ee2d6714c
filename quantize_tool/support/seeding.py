"""Repeatable randomness that leaves the caller's own as it was."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch


def seed_for(*parts: object) -> int:
    """A seed from the position in the run alone, so that a resume has no state to restore."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def _gpus_in_use() -> list[int]:
    """The GPUs that hold tensors. Asking does not start CUDA."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch.cuda.memory_reserved(index)]


def forked_generators() -> AbstractContextManager[None]:
    """Hands back, after the block, the state of each generator that `seed_torch` sets."""
    if torch.backends.mps.is_available():
        return torch.random.fork_rng(devices=[0], device_type="mps")
    return torch.random.fork_rng(devices=_gpus_in_use(), device_type="cuda")


def seed_torch(seed: int) -> None:
    """Seed torch. Unlike `torch.manual_seed`, it leaves alone the GPUs that are not in use."""
    torch.default_generator.manual_seed(seed)
    for index in _gpus_in_use():
        torch.cuda.default_generators[index].manual_seed(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def seed_everything(seed: int) -> None:
    """Seed torch, NumPy and Python, as a user's Dataset may draw from any of them."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators for the block, and hand them back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with forked_generators():
        seed_everything(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def random_order(count: int, seed: int) -> torch.Tensor:
    """The numbers below `count`, shuffled without drawing from the global generator."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
