"""A weight as it is stored."""

import math
from dataclasses import dataclass

import numpy as np

from quantize_tool.formats.codecs.codec import Bytes, Codec, Codes
from quantize_tool.formats.levels import Floats


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """Whole numbers in a codec's bytes, and two scales for each row, the first axis of `shape`.

    A weight is `code * (positive_scale[row] if code > 0 else negative_scale[row])`.
    """

    codec: Codec
    shape: tuple[int, ...]
    packed: Bytes
    positive_scale: Floats
    negative_scale: Floats

    @staticmethod
    def of(codec: Codec, codes: Codes, positive: Floats, negative: Floats) -> "PackedWeight":
        """Pack codes of any shape. Raises ValueError for one that the codec does not have."""
        out_of_range = codes.size and (codes.min() < -codec.top or codes.max() > codec.top)
        if out_of_range or (0 not in codec.levels and not codes.all()):
            wrong = next(int(code) for code in np.unique(codes) if int(code) not in codec.levels)
            raise ValueError(f"{wrong} is not a code of the {codec.name} encoding")
        rows = codes.reshape(len(codes), math.prod(codes.shape[1:]))
        return PackedWeight(codec, codes.shape, codec.pack(rows), positive, negative)

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def codes(self) -> Codes:
        return self.codec.unpack(self.packed, self.shape[0], self.row_length).reshape(self.shape)

    @property
    def has_two_scales(self) -> bool:
        return not np.array_equal(self.positive_scale, self.negative_scale)

    def unpacked(self) -> tuple[Codes, Floats, Floats]:
        """The arrays that `of` takes, which can be cut and joined along their first axis."""
        return self.codes, self.positive_scale, self.negative_scale

    def check(self) -> None:
        """Raise ValueError if the bytes are not what the codec writes for this shape."""
        self.codec.check(self.packed, self.shape[0], self.row_length)
