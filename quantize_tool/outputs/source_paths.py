"""The paths in a checkpoint's record of its model: relative in the file, and absolute in memory."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

#: A path alone, after hf:, or before :NAME.
_AROUND_PATH = re.compile(r"(hf:)?(.*?)((?<=\.py):\w+)?", re.DOTALL | re.IGNORECASE)


def relative_source(source: Any, folder: Path) -> Any:
    """The record with each absolute path made relative to `folder`."""
    return _with_paths(source, lambda path: _relative(path, folder.resolve()))


def located_source(source: Any, folder: Path) -> Any:
    """The record with each relative path that leads to something made absolute."""
    return _with_paths(source, lambda path: _located(path, folder.resolve()))


def _with_paths(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_paths(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_paths(item, change) for item in value]
    if isinstance(value, str) and (parts := _AROUND_PATH.fullmatch(value)):
        return f"{parts[1] or ''}{change(parts[2])}{parts[3] or ''}"
    return value


def _relative(text: str, folder: Path) -> str:
    path = Path(text)
    if not (path.is_absolute() and path.name and os.path.lexists(path)):
        return text
    path = path.parent.resolve() / path.name
    shared = next((each for each in (folder, *folder.parents) if each in path.parents), None)
    if shared is None:  # On another drive.
        return f"./{path.name}"
    *folders, name = path.relative_to(shared).parts
    # From this high up, the names would spell out the absolute path, or the user's name.
    if not shared.name or shared in Path.home().parents:
        folders = list(map(_digest, folders))
    return "/".join([".", *[".."] * (len(folder.parts) - len(shared.parts)), *folders, name])


def _digest(name: str) -> str:
    """Long enough to pick a folder among its neighbours, and too short to tell its name."""
    return "#" + hashlib.sha256(os.fsencode(name)).hexdigest()[:4]


def _located(text: str, folder: Path) -> str:
    if not text.startswith("./"):
        return text
    parts = text.split("/")[1:]
    # A failed run keeps its checkpoint one folder down. Files may also have been moved since.
    searches = [(start, parts) for start in (folder, folder.parent)]
    searches += [(start, parts[n:]) for n in range(len(parts)) for start in (Path.cwd(), folder)]
    found = (path for start, names in searches for path in _followed(start, names))
    return str(next(found, parts[-1] if "#" in text else text))


def _followed(start: Path, names: Sequence[str]) -> Iterator[Path]:
    with suppress(OSError, ValueError):
        if not names:
            yield Path(os.path.normpath(start))
        elif (start / names[0]).exists():
            yield from _followed(start / names[0], names[1:])
        elif names[0].startswith("#"):
            for child in sorted(start.iterdir()):
                if _digest(child.name) == names[0]:
                    yield from _followed(child, names[1:])
