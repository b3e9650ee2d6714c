"""Folders of IDX files, as MNIST and its relatives are published."""

import gzip
import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from quantize_tool.inputs import limits
from quantize_tool.inputs.datasets.source import DataOptions, Split
from quantize_tool.inputs.file_kinds import FETCH_AGAIN, explaining_damage
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.support.errors import InputError

_IMAGES_FILE = re.compile(r"images([-.])idx\d(?=-ubyte(\.gz)?$)", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx_images(path: Path) -> bool:
    return bool(_IMAGES_FILE.search(path.name)) and not path.name.startswith(".")


def find_idx_images(folder: Path, options: DataOptions) -> Path | None:
    # torchvision keeps its downloads in raw/, both gzipped and unpacked.
    files = sorted(file for glob in ("*", "raw/*") for file in folder.glob(glob))
    sets = {file.name.removesuffix(".gz"): file for file in files if is_idx_images(file)}
    wanted = [
        name for name in sets if ("train" in name.lower()) == (options.split is Split.TRAINING)
    ]
    choices = wanted or list(sets)
    if len(choices) > 1:
        raise InputError(f"{folder} holds several IDX sets: {elide(choices)}. Pass one such file.")
    return sets[choices[0]] if choices else None


def read_idx_pair(images: Path, notify: Notify) -> tuple[dict[str, Any], tuple[Path, ...]]:
    """The images as `x` and the labels beside them as `y`, and the files that were read."""
    name = _IMAGES_FILE.sub(r"labels\1idx1", images.name).lower().removesuffix(".gz")
    beside = sorted(images.parent.iterdir())
    labels = next((file for file in beside if file.name.lower().removesuffix(".gz") == name), None)
    if labels is None:
        notify(f"Reading {images}, without labels: there is no {name} beside it.")
        return {"x": _read_idx(images)}, (images,)
    notify(f"Reading {images} and {labels.name}.")
    return {"x": _read_idx(images), "y": _read_idx(labels)}, (images, labels)


def _read_idx(path: Path) -> np.ndarray[Any, Any]:
    with explaining_damage(path), path.open("rb") as raw:
        # Browsers unpack a download and keep its name, so the name cannot be relied on.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        zeros, type_code, rank = struct.unpack(">HBB", file.read(4))
        if zeros or type_code not in _TYPES:
            raise InputError(f"{path} is not an IDX file. {FETCH_AGAIN}")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        dtype = np.dtype(_TYPES[type_code])
        limits.check_tensor(str(path), shape, dtype.itemsize)
        size = math.prod(shape) * dtype.itemsize
        limits.check_expansion(path, size)
        content = file.read(size + 1)
    if len(content) != size:
        raise InputError(f"{path} is truncated or does not match its header. {FETCH_AGAIN}")
    return np.frombuffer(content, dtype).reshape(shape)
