"""Choose the reader for a data source."""

from dataclasses import replace
from pathlib import Path

from quantize_tool.errors import InputError
from quantize_tool.inputs.datasets.array_files import read_arrays
from quantize_tool.inputs.datasets.arrays import rows_from_arrays
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData, content_digest
from quantize_tool.inputs.file_kinds import FileKind, file_kind
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tensor_files import TENSOR_FILE_KINDS


def load_data(spec: str, options: DataOptions, *, trust: bool, notify: Notify) -> LoadedData:
    path = Path(spec).expanduser()
    kind = file_kind(path)
    if kind not in (FileKind.NPZ, FileKind.NPY, *TENSOR_FILE_KINDS):
        raise InputError(f"{path} is {kind.value}. Pass an .npz or .pt file.")
    arrays = read_arrays(path, kind, options, trust=trust, notify=notify)
    loaded = rows_from_arrays(arrays, options, str(path), notify)
    return replace(loaded, files=(path,), fingerprint=content_digest(path))
