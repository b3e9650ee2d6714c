"""Weights while the program is built, and as the `qt_matrix` that a C operator takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantize_tool.formats.codecs import CODECS, widths
from quantize_tool.formats.codecs.codec import Width
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import Floats
from quantize_tool.targets.c.calls import Argument
from quantize_tool.targets.c.library import definitions_for


def _stored_width(encoding: str) -> Width:
    """The narrowest width that has the encoding's codes and a C function to unpack it."""
    codes = set(CODECS[encoding].levels)
    able = (width for width in widths() if definitions_for({f"qt_unpack_{width.name}"}))
    return next(width for width in able if codes <= set(width.levels))


@dataclass(frozen=True, eq=False)
class Matrix:
    """Rows of codes with their scales, or of floats where there is no encoding."""

    rows: NDArray[Any]
    encoding: str | None
    positive: Floats
    negative: Floats

    @property
    def has_two_scales(self) -> bool:
        return not np.array_equal(self.positive, self.negative)

    def members(self, gain: float = 1) -> dict[str, Argument]:
        """Those of a `qt_matrix`, with the scales multiplied by `gain`."""
        width = _stored_width(self.encoding) if self.encoding else None
        rows = width.pack(self.rows.astype(np.int8)) if width else self.rows.astype("f4")
        return {
            "unpack": width and f"qt_unpack_{width.name}",
            "rows": rows,
            "row_count": len(rows),
            "length": self.rows.shape[1],
            "row_bytes": rows[0].nbytes,
            "positive": self.positive * np.float32(gain) if width else None,
            "negative": self.negative * np.float32(gain) if width else None,
        }


class Weights(NamedTuple):
    """For each element of a weight: its code or float, both scales, and its encoding's number.

    They can be sliced, joined and transposed like the weight, and then be packed again.
    """

    values: NDArray[Any]
    positive: NDArray[Any]
    negative: NDArray[Any]
    encodings: NDArray[Any]

    @staticmethod
    def of_layer(layer: PackedLayer) -> "Weights":
        column = (-1,) + (1,) * (len(layer.weight_shape) - 1)
        scales = layer.positive_scale.reshape(column), layer.negative_scale.reshape(column)
        number = np.int8([None, *CODECS].index(layer.encoding))
        return Weights(*np.broadcast_arrays(layer.codes.astype(np.float32), *scales, number))

    @staticmethod
    def of_floats(values: NDArray[Any]) -> "Weights":
        one = np.float32(1)
        return Weights(*np.broadcast_arrays(values.astype(np.float32), one, one, np.int8(0)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def rearranged(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> "Weights":
        return Weights(*map(change, self))

    def matrix(self) -> Matrix | None:
        """With a row for each entry of the first axis. None if the scales vary within a row."""
        values, positive, negative, encodings = (a.reshape(len(a), -1) for a in self)
        has_row_scales = all((scale == scale[:, :1]).all() for scale in (positive, negative))
        if not has_row_scales or (encodings != encodings[0, 0]).any():
            return None
        return Matrix(values, [None, *CODECS][encodings[0, 0]], positive[:, 0], negative[:, 0])
