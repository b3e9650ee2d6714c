"""Choose the part of a set that the rows are wanted for, by the names of its folders or files."""

import re
from collections.abc import Sequence
from pathlib import Path

from quantize_tool.inputs.datasets.source import SPLIT_NAMES, DataOptions, preferred_split
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.support.errors import InputError

_SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?:set)?(?![a-z])")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def subfolders(folder: Path) -> dict[str, Path]:
    """By lower-case name."""
    visible = (path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))
    return {path.name.lower(): path for path in sorted(visible)}


def one_split(folder: Path, options: DataOptions, notify: Notify) -> Path:
    """The subfolder for the split, where subfolders have names like train and test."""
    inner = subfolders(folder)
    if not inner or not set(inner) <= set(SPLIT_NAMES):
        return folder
    chosen = inner[preferred_split(inner, options)]
    notify(f"Using the files in {chosen}.")
    return chosen


def named_for_split(paths: Sequence[Path], options: DataOptions) -> list[Path]:
    """Those with the split in their name, as in instances_val2017.json. All, if none has one."""
    parts: dict[str, list[Path]] = {}
    for path in paths:
        if found := _SPLIT_IN_NAME.search(path.name.lower()):
            parts.setdefault(found[1], []).append(path)
    return parts[preferred_split(parts, options)] if parts else list(paths)


def listed_for_split(
    images: Sequence[Path], lists: Path, options: DataOptions, notify: Notify
) -> list[Path]:
    """The images that VOC's train.txt, val.txt or test.txt in `lists` names. All, without those."""
    files = {name: file for name in SPLIT_NAMES if (file := lists / f"{name}.txt").is_file()}
    if not files:
        return list(images)
    file = files[preferred_split(files, options)]
    known, found = {n: path for path in images for n in (path.stem, path.name)}, set()
    for number, line in enumerate(read_text(file, notify).split("\n"), 1):
        if (name := line.strip()) and name not in known:
            raise InputError(
                f"Line {number} of {file} names {name}, but the set has no such image. Add it, or "
                "remove the line."
            )
        found |= {known[name]} if name else set()
    if not found:
        raise InputError(f"{file} lists no image. Fill or remove it.")
    notify(f"Using the {len(found)} image(s) that {file} lists.")
    return sorted(found)


def read_text(path: Path, notify: Notify) -> str:
    return "".join(TextFile.open(path, notify).chunks())
