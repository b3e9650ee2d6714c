"""Read the file formats that can hold either weights or data."""

from pathlib import Path
from types import ModuleType

import safetensors.torch

from quantize_tool.inputs.file_kinds import FETCH_AGAIN, FileKind
from quantize_tool.inputs.messages import Notify, explained
from quantize_tool.inputs.pickles.loading import Unpickled, read_torch_file

TENSOR_FILE_KINDS = (FileKind.TORCH, FileKind.LEGACY_TORCH, FileKind.SAFETENSORS)


def read_tensor_file(
    path: Path, kind: FileKind, *, trust: bool, notify: Notify, definition: ModuleType | None = None
) -> Unpickled:
    if kind is not FileKind.SAFETENSORS:
        return read_torch_file(path, kind, trust=trust, notify=notify, definition=definition)
    with explained(f"{path} is truncated or damaged", FETCH_AGAIN):
        if str(path).isprintable():
            return Unpickled(safetensors.torch.load_file(path), ())
        # safetensors opens no path that is not UTF-8.
        return Unpickled(safetensors.torch.load(path.read_bytes()), ())
