"""Repeatable randomness that leaves the caller's own as it was."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_for(*parts: object) -> int:
    """Randomness depends on the position in the run alone, so a resume has none to restore."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def seed_everything(seed: int) -> None:
    """A user's Dataset may draw from any of the three global generators."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators for the block, and hand them back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng():
        seed_everything(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
