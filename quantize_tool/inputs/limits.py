"""Limits on input size, checked from headers before memory is spent."""

import math
from collections.abc import Sequence
from pathlib import Path

from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

GIB = 2**30
MAX_TENSOR_BYTES = 64 * GIB
MAX_ARCHIVE_BYTES = 256 * GIB
#: Small archives are exempt from the ratio, since a mask or a constant array shrinks 1000 times.
MAX_EXPANSION_RATIO = 500
EXPANSION_RATIO_APPLIES_FROM = 1 * GIB
MAX_IMAGE_PIXELS = 150_000_000
MAX_TABLE_BYTES = 1 * GIB


def check_expansion(path: Path, expanded_bytes: int) -> None:
    by_ratio = max(EXPANSION_RATIO_APPLIES_FROM, MAX_EXPANSION_RATIO * path.stat().st_size)
    limit = min(MAX_ARCHIVE_BYTES, by_ratio)
    if expanded_bytes > limit:
        raise InputError(
            f"{path} would expand to {expanded_bytes / GIB:.1f} GiB, over the limit of "
            f"{limit / GIB:.1f} GiB for a file of its size. If it is genuine, save it "
            "uncompressed or in smaller parts."
        )


def check_tensor(name: str, shape: Sequence[int], item_bytes: int) -> None:
    size = math.prod(shape) * item_bytes
    if size > MAX_TENSOR_BYTES:
        raise InputError(
            f"{name} has shape {tuple(shape)}, which takes {size / GIB:.0f} GiB; the limit for "
            f"one tensor is {MAX_TENSOR_BYTES // GIB} GiB. If it is genuine data, stream it from "
            f"a Dataset with {Option('data', 'FILE.py:NAME')}."
        )


def check_image(name: str, height: int, width: int) -> None:
    if height * width > MAX_IMAGE_PIXELS:
        raise InputError(
            f"{name} is {width}x{height} pixels, over the limit of {MAX_IMAGE_PIXELS:,} for one "
            "image. Use a smaller one."
        )


def check_table(path: Path, expanded_bytes: int) -> None:
    if expanded_bytes > MAX_TABLE_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_TABLE_BYTES // GIB} GiB for a table. Use part of "
            f"it, or stream it from a Dataset with {Option('data', 'FILE.py:NAME')}."
        )
