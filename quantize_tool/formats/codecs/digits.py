"""Weight codes to bytes and back. Each row starts on a new byte; see docs/formats.md."""

import numpy as np
from numpy.typing import NDArray

from quantize_tool.formats.weight_formats import WEIGHT_FORMATS, Encoding, WeightFormat


def pack(codes: NDArray[np.int8], encoding: Encoding) -> NDArray[np.uint8]:
    """Pack `[rows, length]` codes. The first code of a byte is its least significant digit."""
    form = WEIGHT_FORMATS[encoding]
    levels = form.levels
    out_of_range = codes.size and (codes.min() < levels[0] or codes.max() > levels[-1])
    if out_of_range or (0 not in levels and not codes.all()):
        wrong = next(int(code) for code in np.unique(codes) if int(code) not in levels)
        raise ValueError(f"{wrong} is not a code of the {encoding} encoding")
    if encoding == "int8":
        return np.ascontiguousarray(codes).view(np.uint8)
    rows, length = codes.shape
    plane_bytes, per_byte = form.row_bytes(length) // form.planes, form.digits_per_byte
    positions = np.zeros((rows, plane_bytes * per_byte), np.uint8)
    positions[:, :length] = (codes - np.int8(levels[0])) // np.int8(levels.step)
    packed = np.zeros((rows, form.planes, plane_bytes), np.uint8)
    for plane in range(form.planes):
        positions, digits = np.divmod(positions, np.uint8(form.base))
        for place in range(per_byte):
            packed[:, plane] += digits[:, place::per_byte] * np.uint8(form.base**place)
    return packed.reshape(rows, form.row_bytes(length))


def unpack(packed: NDArray[np.uint8], length: int, encoding: Encoding) -> NDArray[np.int8]:
    """The `[rows, length]` codes that `pack` stored."""
    form = WEIGHT_FORMATS[encoding]
    if packed.ndim != 2 or packed.shape[1] != form.row_bytes(length):
        raise ValueError(f"bytes of shape {packed.shape} do not hold rows of {length} codes")
    check_bytes(packed, encoding)
    if encoding == "int8":
        return packed.view(np.int8)
    codes = np.full((len(packed), length), form.levels[0], np.int8)
    for number, plane in enumerate(np.split(packed, form.planes, axis=1)):
        table = (_digits(form) * form.levels.step * form.base**number).astype(np.int8)
        codes += table[plane].reshape(len(plane), plane.shape[1] * table.shape[1])[:, :length]
    return codes


def check_bytes(packed: NDArray[np.uint8], encoding: Encoding) -> None:
    """Raise ValueError for a byte that `pack` cannot have written."""
    form = WEIGHT_FORMATS[encoding]
    if encoding == "int8":
        return
    is_valid = _digits(form).max(1) < len(form.levels)
    is_valid[form.base**form.digits_per_byte :] = False
    if (wrong := packed[~is_valid[packed]]).size:
        raise ValueError(f"byte {wrong[0]} does not hold {encoding} codes")


def _digits(form: WeightFormat) -> NDArray[np.int64]:
    """`[256, digits_per_byte]`: the digits of every byte."""
    return np.arange(256)[:, None] // form.base ** np.arange(form.digits_per_byte) % form.base
