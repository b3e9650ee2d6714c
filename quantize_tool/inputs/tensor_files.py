"""Read the file formats that can hold either weights or data."""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch

from quantize_tool.inputs.file_kinds import FileKind, explaining_damage
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.pickles.classes import UserClasses
from quantize_tool.inputs.pickles.loading import read_restricted, read_trusted

TENSOR_FILE_KINDS = (FileKind.TORCH, FileKind.LEGACY_TORCH, FileKind.SAFETENSORS)


@dataclass(frozen=True)
class Unpickled:
    value: Any
    imported_files: tuple[Path, ...]


def read_tensor_file(
    path: Path, kind: FileKind, *, trust: bool, notify: Notify, definition: ModuleType | None = None
) -> Unpickled:
    """What the file holds. Saved classes are looked for in `definition`, which `model` names."""
    if kind is not FileKind.SAFETENSORS:
        classes = UserClasses(definition, notify)
        value = read_trusted(path, classes) if trust else read_restricted(path, kind, classes)
        return Unpickled(value, tuple(classes.imported))
    with explaining_damage(path):
        if str(path).isprintable():
            return Unpickled(safetensors.torch.load_file(path), ())
        # safetensors opens no path that is not UTF-8.
        return Unpickled(safetensors.torch.load(path.read_bytes()), ())
