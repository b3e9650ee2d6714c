"""Shuffle rows and deal them into batches without parting those of a group."""

import itertools

import torch
from torch import Tensor

from quantize_tool.support.seeding import random_order, seed_for

#: A larger group is dealt into bundles, so that a few hundred rows still hold many queries.
_MOST_ROWS = 16


def shuffled_bundles(groups: list[range], batch_size: int, seed: int) -> list[Tensor]:
    """The rows of each group, or of a random part of a large one, in a random order."""
    size, bundles = min(batch_size, _MOST_ROWS), list[Tensor]()
    for group in groups:
        if len(group) <= size:
            bundles.append(torch.arange(group.start, group.stop))
        else:
            rows = group.start + random_order(len(group), seed_for(seed, group.start))
            bundles += rows.tensor_split(-(-len(group) // size))
    return [bundles[index] for index in random_order(len(bundles), seed).tolist()]


def by_length(bundles: list[Tensor], lengths: Tensor, pools: int) -> list[Tensor]:
    """The bundles, sorted by their longest row within each of so many pools."""
    size = -(-len(bundles) // pools)
    return [
        bundle
        for start in range(0, len(bundles), size)
        for bundle in sorted(bundles[start : start + size], key=lambda x: int(lengths[x].max()))
    ]


def in_batches(bundles: list[Tensor], count: int) -> list[Tensor]:
    """The bundles in `count` batches of about equal rows. It needs that many bundles."""
    sizes = torch.tensor([len(bundle) for bundle in bundles])
    middles, numbers = sizes.cumsum(0) - sizes / 2, torch.arange(count)
    starts = torch.searchsorted(middles, numbers * sizes.sum() / count)
    # Each batch starts at least one bundle after the last.
    starts = (starts - numbers).cummax(0).values.clamp(max=len(bundles) - count) + numbers
    return [torch.cat(bundles[a:b]) for a, b in itertools.pairwise([*starts.tolist(), None])]
