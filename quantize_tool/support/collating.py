"""Whether a dataset's rows are of one size."""

from collections.abc import Callable, Sequence
from typing import Any

from quantize_tool.support.seeding import own_randomness


def can_be_batched(dataset: Any, keys: Sequence[Any], collate: Callable[[list[Any]], Any]) -> bool:
    """False if a spread of a dataset's rows can each be collated alone, but not together."""
    with own_randomness(0):
        items = [dataset[key] for key in keys[:: len(keys) // 32 + 1]]
        try:
            return not items or collate(items) is not None
        except (RuntimeError, ValueError):
            collate(items[:1])
            return False
