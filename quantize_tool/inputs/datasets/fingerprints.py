"""Digests that change when data does, but not when it is moved or copied."""

import hashlib
import zipfile
from collections.abc import Iterable
from pathlib import Path

from quantize_tool.inputs.file_kinds import ZIP_MAGIC
from quantize_tool.support.batches import Batch

_HASHED_BLOCKS, _BLOCK_BYTES = 64, 2**20


def fingerprint(facts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for fact in facts:
        digest.update(repr(fact).encode())
    return digest.hexdigest()[:16]


def content_digest(path: Path) -> str:
    """A digest of a zip file's checksums, or else of up to 64 MiB from all over the file."""
    with path.open("rb") as file:
        is_zip = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            # torch.save adds records that vary with the file's name.
            entries = [entry for entry in archive.infolist() if "/." not in entry.filename]
            return fingerprint((entry.CRC, entry.file_size) for entry in entries)
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(_BLOCK_BYTES, size // _HASHED_BLOCKS)):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def bytes_of(batch: Batch) -> bytes:
    tensors = (*batch.args, *batch.kwargs.values(), batch.labels)
    return b"".join(tensor.numpy().tobytes() for tensor in tensors if tensor is not None)
