"""New inputs from a few, for distillation: the teacher can label anything."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantize_tool.support.batches import PADDING_MASK, FeedBatch

_TOKENS = "input_ids"
_SWAPPED_SHARE = 0.2


def is_image(x: Tensor) -> bool:
    return x.ndim == 4 and x.is_floating_point() and x.shape[1] <= 4 and min(x.shape[2:]) >= 8


def mirrored(batch: FeedBatch, share: float = 1.0) -> FeedBatch:
    """The batch and its labels, with about this share of its images flipped left to right."""
    flips = (torch.rand(len(batch)) < share if share < 1 else torch.tensor(True)).view(-1, 1, 1, 1)
    feed = {
        name: x.flip(-1).where(flips.to(x.device), x) if is_image(x) else x
        for name, x in batch.feed.items()
    }
    return FeedBatch(feed, batch.labels, count=batch.count)


def is_text(batch: FeedBatch) -> bool:
    """By the names of Hugging Face, as other whole numbers may each index another table."""
    tokens, mask = batch.feed.get(_TOKENS), batch.feed.get(PADDING_MASK)
    return (
        tokens is not None and mask is not None and tokens.ndim == 2 and tokens.shape == mask.shape
    )


def with_swapped_tokens(batches: Sequence[FeedBatch]) -> Iterator[FeedBatch]:
    """The texts, with some tokens replaced by others that they hold, rare ones as often as any.

    Padding stays, and so do the tokens that most rows have, as those mark a row's parts.
    """
    rows = [
        tokens[mask != 0].unique()
        for batch in batches
        for tokens, mask in zip(batch.feed[_TOKENS], batch.feed[PADDING_MASK], strict=True)
    ]
    seen, counts = torch.cat(rows).unique(return_counts=True)
    words = seen[2 * counts <= len(rows)]
    for batch in batches if len(words) else ():
        tokens = batch.feed[_TOKENS]
        is_word = torch.isin(tokens, words) & (batch.feed[PADDING_MASK] != 0)
        is_swapped = is_word & (torch.rand(tokens.shape) < _SWAPPED_SHARE).to(tokens.device)
        others = words[torch.randint(len(words), tokens.shape)]
        yield replace(batch, feed=batch.feed | {_TOKENS: others.where(is_swapped, tokens)})


def shifted(images: Tensor) -> Tensor:
    """The batch, rolled by up to a fourteenth of each side."""
    reach = [max(1, size // 14) for size in images.shape[2:]]
    offsets = [int(torch.randint(-most, most + 1, ())) for most in reach]
    return images.roll(offsets, tuple(range(2, images.ndim)))


def augment(sample: FeedBatch) -> FeedBatch:
    """Blend most rows with another row, and vary images further. The result has no labels."""
    # Drawn once, so that the inputs of one row stay in step.
    share, blends, mirrors, contrast = torch.rand(4, len(sample))

    def varied(x: Tensor) -> Tensor:
        if not x.is_floating_point() or len(x) != len(sample) or not x.isfinite().all():
            return x

        def by_row(values: Tensor) -> Tensor:
            return values.to(x).reshape(-1, *[1] * (x.ndim - 1))

        is_spatial = x.ndim >= 4
        if is_spatial:
            x = torch.where(by_row(mirrors) < 0.5, x.flip(-1), x)
        x = x.lerp(x.roll(1, 0), by_row(share / 2 * (blends < 0.75)))
        if not is_spatial:
            return x
        # Only some: a model of centred images would spend its few bits on what it never sees.
        x[: len(x) // 3] = shifted(x[: len(x) // 3])
        darkest = by_row(x.flatten(1).amin(1))
        return darkest + (x - darkest) * by_row(0.7 + 0.6 * contrast)

    return FeedBatch({name: varied(x) for name, x in sample.feed.items()}, None)
