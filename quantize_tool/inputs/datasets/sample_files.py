"""A set with a file for each sample, on disk or inside a table."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from quantize_tool.inputs.datasets.fingerprints import content_digest, fingerprint
from quantize_tool.support.errors import InputError

_HASHED_FILES = 64
_TRIED_NAMES = 32


@dataclass(frozen=True)
class Embedded:
    """A file's content inside a table. It is read as a `Path` is."""

    #: Where it is, for messages.
    place: str
    content: bytes = field(repr=False)

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.place


File = Path | Embedded


@dataclass(frozen=True)
class SampleFiles:
    #: Or the table that lists them.
    folder: Path
    paths: Sequence[File]
    labels: Tensor | None = None
    class_names: list[str] | None = None
    #: Each sample's mask or target, if it has one.
    answers: Sequence[File] = ()
    are_masks: bool = False


def fingerprint_of(files: Sequence[Path], folder: Path) -> str:
    """Of all the files' names and sizes, and of the content of some."""
    names = (f.relative_to(folder) if f.is_relative_to(folder) else Path(f.name) for f in files)
    facts = [(n.as_posix(), file.stat().st_size) for n, file in zip(names, files, strict=True)]
    return fingerprint([*facts, *map(content_digest, files[:: len(files) // _HASHED_FILES or 1])])


def locate(names: Sequence[str], places: Sequence[str], listing: Path) -> list[Path]:
    """The files that `listing` names, each at one of `places` in it.

    They lie in one folder: that of `listing`, the one above, one inside either, or the current one.
    """
    if not names:
        return []
    # Unlike pathlib's, this expanduser leaves a name such as ~1.png as it is.
    paths = [Path(os.path.expanduser(name.strip().replace("\\", "/"))) for name in names]  # noqa: PTH111
    folder = _folder_of(paths[:: len(paths) // _TRIED_NAMES or 1], listing)
    for path, place in zip(paths, places, strict=True):
        if not (folder / path).is_file():
            raise InputError(
                f"{place} names the file {path}, but {folder / path} does not exist. Correct the "
                "path, or remove the entry."
            )
    return [folder / path for path in paths]


def _folder_of(tried: Sequence[Path], listing: Path) -> Path:
    """The parts of a set may number their files alike, so the most hits alone do not decide."""
    home = listing.parent
    above = home.parent if home.name not in ("", "..") else home / ".."

    def hits(folder: Path) -> int:
        return sum((folder / path).is_file() for path in tried)

    if near := next(filter(hits, (home, above, Path())), None):
        return near
    roots = [home, *[above] * home.name.lower().startswith(("annot", "label", "meta"))]
    merits = {
        folder: (_letters_named(folder.relative_to(root), listing), count)
        for root in roots
        for folder in (*sorted(root.glob("*/")), *sorted(root.glob("*/*/")))
        if (count := hits(folder))
    }
    best = [folder for folder, merit in merits.items() if merit == max(merits.values())]
    if len(best) > 1:
        raise InputError(
            f"The files that {listing} names are both in {best[0]} and in {best[1]}. Give their "
            "paths from the folder that it lies in."
        )
    return best[0] if best else home


def _letters_named(folder: Path, listing: Path) -> int:
    """How much of the folder's path is in the name of `listing`, as train is in train.csv."""
    return sum(len(part) for part in folder.parts if part.lower() in listing.stem.lower())
