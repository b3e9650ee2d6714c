"""Read named arrays from .npz, .npy, .pt and safetensors files."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from quantize_tool.inputs import limits
from quantize_tool.inputs.datasets.source import SPLIT_NAMES, DataOptions, preferred_split
from quantize_tool.inputs.file_kinds import FETCH_AGAIN, FileKind, explaining_damage
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.inputs.tensor_files import read_tensor_file
from quantize_tool.support.errors import InputError


def read_arrays(
    path: Path, kind: FileKind, options: DataOptions, *, trust: bool, notify: Notify
) -> dict[str, Any]:
    if kind in (FileKind.NPZ, FileKind.NPY):
        with explaining_damage(path):
            saved = _read_npz(path) if kind is FileKind.NPZ else _read_npy(path)
    else:
        saved = read_tensor_file(path, kind, trust=trust, notify=notify).value
    return _one_split(name_arrays(saved, options, str(path)), options, path, notify)


def name_arrays(saved: object, options: DataOptions, source: str) -> dict[str, Any]:
    """The arrays by name. Those without are the model's inputs in order, and then the labels."""
    if isinstance(saved, Mapping):
        return {str(name): value for name, value in saved.items()}
    if isinstance(saved, TensorDataset):
        saved = saved.tensors
    if isinstance(saved, Tensor | np.ndarray):
        saved = (saved,)
    if not isinstance(saved, Sequence) or isinstance(saved, str):
        fix = "It belongs in the model's place." if isinstance(saved, nn.Module) else ""
        raise InputError(
            f"{source} holds a {type(saved).__name__}, not data. "
            + (fix or "Give a tensor, (inputs, labels) or a dict of tensors.")
        )
    count = max(options.required_inputs, len(saved) - 1, 1)
    names = options.input_names or ("x",)
    if count > len(names) or count > len(saved):
        raise InputError(
            f"{source} gives {len(saved)} unnamed array(s), but the model takes {elide(names, 6)}. "
            "Give one array for each input, with its rows stacked, and then the labels."
        )
    label = "labels" if "y" in names[:count] else "y"
    return dict(zip((*names[:count], label), saved, strict=False))


def _read_npz(path: Path) -> object:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            name = entry.filename.removesuffix(".npy")
            with archive.open(entry) as file:
                arrays[name] = _read_array(file, f"'{name}' in {path}", entry.file_size)
    # np.savez(path, x, y) makes these names up.
    unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    return list(arrays.values()) if unnamed else arrays


def _read_npy(path: Path) -> object:
    with path.open("rb") as file:
        return _read_array(file, str(path), path.stat().st_size)


def _read_array(file: IO[bytes], name: str, stored_bytes: int) -> object:
    version = npy.read_magic(file)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which are not loaded. Save it as numbers of "
            "one shape, or labels as strings with .astype(str)."
        )
    limits.check_tensor(name, shape, dtype.itemsize)
    if np.prod(shape) * dtype.itemsize > stored_bytes:
        raise InputError(f"{name} is truncated: it is too short for shape {shape}. {FETCH_AGAIN}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _one_split(
    arrays: dict[str, Any], options: DataOptions, path: Path, notify: Notify
) -> dict[str, Any]:
    """Pick from names such as x_train, y_train, x_test and y_test."""
    if any(name in arrays for name in options.input_names):
        return arrays
    parts: dict[str, dict[str, str]] = {}
    for word in SPLIT_NAMES:
        pattern = re.compile(f"^{word}_|_{word}$", re.IGNORECASE)
        if names := {pattern.sub("", name): name for name in arrays if pattern.search(name)}:
            parts[word] = names
    if not parts:
        return arrays
    chosen = parts[preferred_split(parts, options)]
    notify(f"{path}: using {elide(chosen.values())}.")
    return {short: arrays[name] for short, name in chosen.items()}
