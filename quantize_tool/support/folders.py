"""Write files into a folder that may hold others' files too: all of ours, or none.

A list in the folder keeps the checksum of each file written. Only a file that still has that
checksum is ever replaced or removed.
"""

import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from quantize_tool.support.errors import InputError
from quantize_tool.support.files import Move, move_together, scratch_folder

CHECKSUMS = ".quantize-tool.json"
_FIX = "Choose an empty or a new folder."


class FolderTaken(InputError):
    """A file of the user's is in the way."""


def check_folder(folder: Path, files: Mapping[str, bytes | None]) -> None:
    """Fail if `write_folder` would. None stands for content that is not known yet."""
    try:
        for place in {(folder / name).parent for name in files}:
            if not (existing := _nearest_existing(place)).is_dir():
                kind = FolderTaken if existing.is_relative_to(folder) else InputError
                raise kind(f"Cannot write into {folder}: {existing} is no folder. {_FIX}")
            tempfile.TemporaryFile(dir=existing).close()
        written = _written_before(folder)
        for name, content in files.items():
            path = folder / name
            is_same = content is not None and _checksum(path) == _checksum_of(content)
            if os.path.lexists(path) and name not in written and not is_same:
                raise FolderTaken(
                    f"{path} was not written by quantize-tool, or has changed since, so it is not "
                    "replaced. Choose another folder, or move that file away."
                )
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}. {_FIX}") from error


def free_folder(folder: Path, files: Mapping[str, bytes | None]) -> Path:
    """`folder`, or the first of `folder.2`, `folder.3`... where no file of the user's is hit."""
    named = folder.resolve() if folder.name in ("", "..") else folder
    others = (named.with_name(f"{named.name}.{number}") for number in itertools.count(2))
    for choice in itertools.chain([folder], others):
        with suppress(FolderTaken):
            check_folder(choice, files)
            break
    return choice


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` by their relative names, and remove those that only an earlier call wrote."""
    with drafted_folder(folder, files) as moves:
        move_together(moves)


@contextmanager
def drafted_folder(folder: Path, files: Mapping[str, bytes]) -> Iterator[list[Move]]:
    """Write drafts, and give the moves that `write_folder` makes. The last file lands last."""
    check_folder(folder, files)
    written = _written_before(folder)
    # A file of the user's that already has this content stays theirs.
    files = {n: x for n, x in files.items() if n in written or not (folder / n).exists()}
    listed = {"sha256": {name: _checksum_of(content) for name, content in files.items()}}
    with scratch_folder(_nearest_existing(folder)) as scratch:
        numbers = itertools.count()

        def writing(name: str, content: bytes) -> Move:
            (draft := scratch / str(next(numbers))).write_bytes(content)
            return Move(draft, folder / name)

        # A list that came with a download may name any path.
        inside = [n for n in written if (folder / n).resolve().is_relative_to(folder.resolve())]
        yield [
            # While files move, the list owns both sets, so a kill disowns none.
            writing(CHECKSUMS, json.dumps(listed | {"earlier": written}, indent=2).encode()),
            *(Move.removal(folder / name, scratch) for name in reversed(inside)),
            *itertools.starmap(writing, files.items()),
            writing(CHECKSUMS, json.dumps(listed, indent=2).encode()),
        ]


def _nearest_existing(path: Path) -> Path:
    parents = (*path.parents, *path.absolute().parents)
    return next(each for each in (path, *parents) if os.path.lexists(each))


def _written_before(folder: Path) -> dict[str, str]:
    """The listed files that are unchanged, with their checksums."""
    if not os.path.lexists(folder / CHECKSUMS):
        return {}
    with suppress(ValueError, TypeError, IsADirectoryError, FileNotFoundError):
        match json.loads((folder / CHECKSUMS).read_bytes()):
            case {"sha256": dict(checksums), **others}:
                earlier: Any = others.get("earlier", {})
                return {
                    name: checksum
                    for name, checksum in (*dict(earlier).items(), *checksums.items())
                    if checksum is not None and _checksum(folder / name) == checksum
                }
    raise FolderTaken(
        f"{folder / CHECKSUMS} is damaged, so it is not known which files may be replaced. {_FIX}"
    )


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _checksum_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
