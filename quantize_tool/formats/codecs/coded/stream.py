"""The parts of a coded stream, and its bytes. docs/formats.md defines them.

A tier lists tuples of symbols in a table, and cuts the table into buckets of about equally common
tuples. A tuple is then a bucket's number and a few plain bits, its place in that bucket. The
bucket numbers of the codes are the symbols of a second tier, whose own have a fixed width.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantize_tool.formats.codecs.codec import Bytes, Codes

#: The bytes of each number in the header. The last seven are the sizes of the sections after it.
HEADER_FIELDS = (4, 4, 1, 1, 1, 4, 1, 3, 4, 1, 3, 4)
HEADER_BYTES = sum(HEADER_FIELDS)
#: Of a field of bits, so that two bytes hold it wherever it starts.
WIDEST = 8
#: A head takes a bit or more, so this bounds the codes that a few bytes can unfold to.
LONGEST_TUPLE = 64


class Tier(NamedTuple):
    """Turns bucket numbers into symbols."""

    #: Bucket `i` holds the next `2 ** widths[i]` rows of `table`.
    widths: Bytes
    table: Bytes
    #: The fields of bits that give each tuple's place in its bucket.
    places: Bytes

    def symbols(self, buckets: Bytes) -> Bytes:
        _require(buckets.max() < len(self.widths), "names a bucket that it lacks")
        rows = bucket_starts(self.widths)[buckets] + read_fields(self.places, self.widths[buckets])
        _require(rows.max() < len(self.table), "names a tuple that it lacks")
        return self.table.take(rows, axis=0).ravel()


class Stream(NamedTuple):
    """`groups` fields of `width` bits in `heads`, which the two tiers turn into `total` codes."""

    total: int
    groups: int
    width: int
    heads: Bytes
    of_buckets: Tier
    of_codes: Tier

    def to_bytes(self) -> Bytes:
        tiers = self.of_buckets, self.of_codes
        sections = [self.heads, *(part.ravel() for tier in tiers for part in tier)]
        if self.total >> 32 or max(map(len, sections)) >> 28:  # The decoder counts bits in int32.
            raise ValueError(f"{self.total:,} codes are too many for one coded stream")
        numbers = [self.total, self.groups, self.width, *(tier.table.shape[1] for tier in tiers)]
        fields = zip([*numbers, *map(len, sections)], HEADER_FIELDS, strict=True)
        header = b"".join(number.to_bytes(size, "little") for number, size in fields)
        return np.concatenate([np.frombuffer(header, np.uint8), *sections])

    @staticmethod
    def from_bytes(packed: Bytes, total: int) -> "Stream":
        """Raises ValueError unless the header fits both the bytes and a weight of `total` codes."""
        _require(packed.ndim == 1 and len(packed) >= HEADER_BYTES, "is cut short")
        *fields, body = np.split(packed, np.cumsum(HEADER_FIELDS))
        stated, groups, width, *rest = (int.from_bytes(x.tobytes(), "little") for x in fields)
        lengths, sizes = rest[:2], rest[2:]
        _require(sum(sizes) == len(body), "is cut short, or has bytes to spare")
        _require(stated == total, f"holds {stated} codes, not {total}")
        heads, *sections = np.split(body, np.cumsum(sizes[:-1]))
        tiers = _tier(lengths[0], *sections[:3]), _tier(lengths[1], *sections[3:])
        is_whole = groups == max(-(-total // (lengths[0] * lengths[1])), 1)
        is_held = 1 <= width <= WIDEST and len(heads) == -(-groups * width // 8)
        _require(is_whole and is_held, "has a damaged header")
        return Stream(total, groups, width, heads, *tiers)

    def codes(self) -> Codes:
        """Raises ValueError for a damaged stream."""
        heads = read_fields(self.heads, np.full(self.groups, self.width, np.uint8))
        _require(128 not in self.of_codes.table, "holds the code -128")
        return self.of_codes.symbols(self.of_buckets.symbols(heads))[: self.total].view(np.int8)


def bucket_starts(widths: Bytes) -> NDArray[np.int32]:
    sizes = np.int32(1) << widths.astype(np.int32)
    return np.cumsum(sizes, dtype=np.int32) - sizes


def write_fields(values: Bytes, widths: Bytes) -> Bytes:
    """Each value in its own number of bits, lowest bit first."""
    starts, size = _field_starts(widths)
    shifted = values.astype(np.uint16) << (starts.astype(np.uint8) & 7)
    pairs = np.bincount(starts >> 3, shifted, size + 1).astype(np.uint16)
    pairs[1:] |= pairs[:-1] >> 8
    return pairs[:size].astype(np.uint8)


def read_fields(run: Bytes, widths: Bytes) -> Bytes:
    """The inverse of `write_fields`."""
    starts, size = _field_starts(widths)
    _require(size == len(run), "has more or fewer bits than its tuples take")
    padded = np.pad(run, (0, 2)).astype(np.uint16)
    pairs = padded[:-1] | padded[1:] << 8
    masks = (np.uint16(1) << widths) - np.uint16(1)
    return np.asarray(pairs[starts >> 3] >> (starts.astype(np.uint8) & 7) & masks, np.uint8)


def _field_starts(widths: Bytes) -> tuple[NDArray[np.int64], int]:
    """Each field's first bit, and the bytes that all take."""
    ends = np.cumsum(widths, dtype=np.int64)
    return ends - widths, -(-int(ends[-1]) // 8)


def _tier(length: int, widths: Bytes, table: Bytes, places: Bytes) -> Tier:
    is_table = 1 <= length <= LONGEST_TUPLE and len(table) % length == 0
    _require(is_table and widths.max(initial=0) <= WIDEST, "has a damaged table")
    return Tier(widths, table.reshape(-1, length), places)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(f"the coded stream {problem}")
