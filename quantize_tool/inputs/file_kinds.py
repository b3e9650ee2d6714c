"""Tell what a file holds from its content, since extensions such as .pt and .bin say little."""

import zipfile
from contextlib import AbstractContextManager
from enum import Enum
from pathlib import Path

from quantize_tool.inputs import limits
from quantize_tool.inputs.messages import explained
from quantize_tool.support.errors import InputError

FETCH_AGAIN = "Download or save it again."
ZIP_MAGIC = b"PK\x03\x04"
#: Before the zip format, `torch.save` began with this number, pickled.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class FileKind(Enum):
    TORCH = "a torch.save file"
    LEGACY_TORCH = "a torch.save file in the format before PyTorch 1.6"
    SAFETENSORS = "a safetensors file"
    PROGRAM = "a torch.export program"
    TORCHSCRIPT = "a TorchScript archive"
    ONNX = "an ONNX file"
    NPZ = "a NumPy .npz archive"
    NPY = "a NumPy array"
    PARQUET = "a Parquet table"
    PICKLE = "a plain pickle, not written by torch.save"
    HDF5 = "an HDF5 or Keras file"
    ARCHIVE = "a compressed archive that needs unpacking"
    OTHER = "in no known format"


def explaining_damage(path: Path) -> AbstractContextManager[None]:
    """Report whatever the block raises as damage to the file."""
    return explained(f"{path} is truncated or damaged", FETCH_AGAIN)


def file_kind(path: Path) -> FileKind:
    """The file's kind. Raises if it is missing, empty, cut short or a stand-in for the real one."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Save it to disk and pass that file.")
    with explained(f"Cannot read {path}", "Check its permissions."), path.open("rb") as file:
        head = file.read(256)
    _refuse_placeholder(path, head)
    if head.startswith(ZIP_MAGIC):
        return _zip_kind(path)
    if head.startswith(b"\x93NUMPY"):
        return FileKind.NPY
    if head.startswith(b"PAR1\x15"):
        return FileKind.PARQUET
    if head[4:9] == b"\0\0\0\0{":
        return FileKind.SAFETENSORS
    if head.startswith(b"\x80"):
        return FileKind.LEGACY_TORCH if _LEGACY_MAGIC in head[:32] else FileKind.PICKLE
    if head.startswith(b"\x89HDF"):
        return FileKind.HDF5
    if head.startswith((b"\x1f\x8b", b"\xfd7zXZ", b"7z\xbc\xaf")):
        return FileKind.ARCHIVE
    # An ONNX model opens with protobuf field 1, the IR version, then another of its fields.
    if len(head) > 2 and head[0] == 0x08 and head[1] < 0x20 and head[2] in b'\x12\x1a"(2:B':
        return FileKind.ONNX
    return FileKind.OTHER


def _refuse_placeholder(path: Path, head: bytes) -> None:
    if not head:
        raise InputError(f"{path} is empty. {FETCH_AGAIN}")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
            "repository."
        )
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is a web page. Download the raw file instead of its page.")


def _zip_kind(path: Path) -> FileKind:
    with explaining_damage(path), zipfile.ZipFile(path) as zipped:
        limits.check_expansion(path, sum(entry.file_size for entry in zipped.infolist()))
        names = zipped.namelist()
    # torch puts every record under one folder, named after the file as it was first saved.
    records = {name.partition("/")[2] for name in names}
    if "archive_format" in records or "serialized_exported_program.json" in names:
        return FileKind.PROGRAM
    if "constants.pkl" in records:
        return FileKind.TORCHSCRIPT
    if "data.pkl" in records:
        return FileKind.TORCH
    return FileKind.NPZ if all(name.endswith(".npy") for name in names) else FileKind.ARCHIVE
