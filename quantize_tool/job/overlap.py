"""Find rows that are both scored and used to shape the model, which flatters the score."""

import hashlib
from collections.abc import Iterable

from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.support.batches import PADDING_MASK, Data, FeedBatch, Rows, SubsetRows
from quantize_tool.support.seeding import own_randomness

#: Large sets are compared on evenly spaced rows, which still finds one set that is given twice.
_MOST_VALUES = 1 << 24
_MOST_ROWS = 10_000
#: Honest splits of short texts or small tables have a few rows in common.
_SHARE_TO_TELL = 0.25


def shares_rows(model: QuantizedModel, scored: Data, other: Data) -> bool:
    mine = _digests(model, scored)
    return len(mine & _digests(model, other)) >= _SHARE_TO_TELL * len(mine)


def _digests(model: QuantizedModel, data: Data) -> set[bytes]:
    interface = model.quantization.interface
    with own_randomness(0):
        first = Feeder(model, data, 1).first
        values = sum(x.numel() for x in first.feed.values()) // len(first)
        most = max(8, min(_MOST_ROWS, _MOST_VALUES // max(values, 1)))
        if isinstance(data, Rows):
            data = SubsetRows(data, range(0, len(data), -(-len(data) // most)))
        found: list[bytes] = []
        for batch in Feeder(model, data, 64):
            found += _row_digests(batch, dict(interface.batch_axes))
            if len(found) >= most:
                break
    return set(found)


def _row_digests(batch: FeedBatch, axes: dict[str, int]) -> Iterable[bytes]:
    for row in range(len(batch)):
        parts = {name: batch.feed[name].select(axis, row) for name, axis in axes.items()}
        digest, mask = hashlib.sha256(), parts.get(PADDING_MASK)
        for part in parts.values():
            is_padded = mask is not None and mask.shape == part.shape
            digest.update((part[mask != 0] if is_padded else part).numpy().tobytes())
        yield digest.digest()
