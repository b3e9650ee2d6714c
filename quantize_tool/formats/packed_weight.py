"""A weight as it is stored."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantize_tool.formats.codecs.codec import Bytes, Codec, Codes, Width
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
        weight = PackedWeight(codec, codes.shape, codec.pack(rows), positive, negative)
        if weight.is_stream:
            vars(weight)["_kept_codes"] = codes
        return weight

    @property
    def is_stream(self) -> bool:
        """Whether a row can only be read with all the others."""
        return not isinstance(self.codec, Width)

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def codes(self) -> Codes:
        return self._kept_codes if self.is_stream else self._unpack()

    @cached_property
    def levels(self) -> range:
        """The codes that it may hold: a width's own, or in a stream those up to its largest."""
        if not self.is_stream:
            return self.codec.levels
        top = int(max(self.codes.max(initial=1), -self.codes.min(initial=0)))
        return range(-top, top + 1)

    @property
    def has_two_scales(self) -> bool:
        return not np.array_equal(self.positive_scale, self.negative_scale)

    def unpacked(self) -> tuple[Codes, Floats, Floats]:
        """The arrays that `of` takes, which can be cut and joined along their first axis."""
        return self.codes, self.positive_scale, self.negative_scale

    def rescaled(self, positive: Floats, negative: Floats) -> "PackedWeight":
        weight = replace(self, positive_scale=positive, negative_scale=negative)
        if self.is_stream:
            vars(weight)["_kept_codes"] = self.codes
        return weight

    def check(self) -> None:
        """Raise ValueError if the bytes are not what the codec writes for this shape."""
        if self.is_stream:
            vars(self)["_kept_codes"] = self._unpack()
        else:
            self.codec.check(self.packed, self.shape[0], self.row_length)

    @cached_property
    def _kept_codes(self) -> Codes:
        """A stream is slow to read, whereas a width's codes would only take memory."""
        return self._unpack()

    def _unpack(self) -> Codes:
        return self.codec.unpack(self.packed, self.shape[0], self.row_length).reshape(self.shape)
