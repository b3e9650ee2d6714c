"""Write files into a folder that may hold others' files too: all of ours, or none.

A list in the folder keeps the checksum of each file written. Only a file that still has that
checksum is ever replaced or removed.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from quantize_tool.support.errors import InputError
from quantize_tool.support.files import write_failure

CHECKSUMS = ".quantize-tool.json"
_FIX = "Choose an empty or a new folder."


def check_folder(folder: Path, files: Mapping[str, bytes | None]) -> None:
    """Fail if `write_folder` would. None stands for content that is not known yet."""
    try:
        for place in {(folder / name).parent for name in files}:
            if not (existing := _nearest_existing(place)).is_dir():
                raise InputError(f"Cannot write into {folder}: {existing} is no folder. {_FIX}")
            tempfile.TemporaryFile(dir=existing).close()
        written = _written_before(folder)
        for name, content in files.items():
            path = folder / name
            is_same = content is not None and _checksum(path) == _checksum_of(content)
            if os.path.lexists(path) and name not in written and not is_same:
                raise InputError(
                    f"{path} was not written by quantize-tool, or has changed since, so it is not "
                    "replaced. Choose another folder, or move that file away."
                )
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}. {_FIX}") from error


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` by their relative names, and remove those that only an earlier call wrote."""
    check_folder(folder, files)
    nearest = _nearest_existing(folder)
    try:
        written = _written_before(folder)
        # A file of the user's that already has this content stays theirs.
        files = {n: x for n, x in files.items() if n in written or not (folder / n).exists()}
        checksums = {name: _checksum_of(content) for name, content in files.items()}
        files[CHECKSUMS] = json.dumps({"sha256": checksums}, indent=2).encode()
        # A list that came with a download may name any path.
        inside = [n for n in written if (folder / n).resolve().is_relative_to(folder.resolve())]
        with (
            tempfile.TemporaryDirectory(prefix=".quantize-tool-", dir=nearest) as drafts,
            ExitStack() as undo,
        ):
            names = dict.fromkeys([*inside, *files])
            places = {name: Path(drafts, str(number)) for number, name in enumerate(names)}
            # A full disk may show only when flushing, so nothing moves until all is flushed.
            for name, content in files.items():
                with places[name].open("wb") as stream:
                    stream.write(content)
                    stream.flush()
                    os.fsync(stream.fileno())
            for name, draft in places.items():
                if (path := folder / name).exists():
                    _move(path, draft.with_suffix(".old"), undo)
                if name in files:
                    _make_folder(path.parent, undo)
                    _move(draft, path, undo)
            undo.pop_all()
    except OSError as error:
        raise write_failure(folder, error.strerror or str(error)) from error


def _move(source: Path, destination: Path, undo: ExitStack) -> None:
    source.replace(destination)
    undo.callback(destination.replace, source)


def _make_folder(folder: Path, undo: ExitStack) -> None:
    for each in reversed([folder, *folder.parents]):
        if not each.exists():
            each.mkdir()
            undo.callback(each.rmdir)


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))


def _written_before(folder: Path) -> list[str]:
    """The listed files that are unchanged."""
    if not (folder / CHECKSUMS).exists():
        return []
    with suppress(ValueError):
        match json.loads((folder / CHECKSUMS).read_bytes()):
            case {"sha256": dict(checksums)}:
                return [
                    name
                    for name, checksum in checksums.items()
                    if checksum is not None and _checksum(folder / name) == checksum
                ]
    raise InputError(
        f"{folder / CHECKSUMS} is damaged, so it is not known which files may be replaced. {_FIX}"
    )


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _checksum_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
