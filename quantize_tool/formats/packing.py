"""Weight codes to bytes and back. Each row starts on a new byte; see docs/formats.md."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Encoding = Literal["binary", "ternary", "int8"]

CODES_PER_BYTE: dict[Encoding, int] = {"binary": 8, "ternary": 5, "int8": 1}
ALLOWED_CODES: dict[Encoding, range] = {
    "binary": range(-1, 2, 2),
    "ternary": range(-1, 2),
    "int8": range(-127, 128),
}


def row_bytes(length: int, encoding: Encoding) -> int:
    return -(-length // CODES_PER_BYTE[encoding])


def pack(codes: NDArray[np.int8], encoding: Encoding) -> NDArray[np.uint8]:
    """Pack `[rows, length]` codes. The first code of a byte is its least significant digit."""
    allowed = ALLOWED_CODES[encoding]
    out_of_range = codes.size and (codes.min() < allowed[0] or codes.max() > allowed[-1])
    if out_of_range or (encoding == "binary" and not codes.all()):
        wrong = next(int(code) for code in np.unique(codes) if int(code) not in allowed)
        raise ValueError(f"{wrong} is not a code of the {encoding} encoding")
    if encoding == "int8":
        return np.ascontiguousarray(codes).view(np.uint8)
    if encoding == "binary":
        return np.packbits(codes > 0, axis=1, bitorder="little")
    rows, length = codes.shape
    digits = np.zeros((rows, row_bytes(length, encoding) * 5), np.uint8)
    digits[:, :length] = codes + 1
    packed = np.zeros((rows, row_bytes(length, encoding)), np.uint8)
    for place in range(5):
        packed += digits[:, place::5] * np.uint8(3**place)
    return packed


def unpack(packed: NDArray[np.uint8], length: int, encoding: Encoding) -> NDArray[np.int8]:
    """The `[rows, length]` codes that `pack` stored."""
    if packed.ndim != 2 or packed.shape[1] != row_bytes(length, encoding):
        raise ValueError(f"bytes of shape {packed.shape} do not hold rows of {length} codes")
    if encoding == "int8":
        return packed.view(np.int8)
    if encoding == "binary":
        bits = np.unpackbits(packed, axis=1, count=length, bitorder="little")
        return bits.view(np.int8) * np.int8(2) - np.int8(1)
    if packed.size and packed.max() >= 3**5:
        raise ValueError(f"byte {packed.max()} does not hold five ternary codes")
    table = (np.arange(3**5)[:, None] // 3 ** np.arange(5) % 3 - 1).astype(np.int8)
    return table[packed].reshape(len(packed), packed.shape[1] * 5)[:, :length]
