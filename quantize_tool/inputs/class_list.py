"""Read `classes`: the names of a model's classes, in the order of its outputs."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantize_tool.inputs.messages import Notify, elide, explained
from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_FIX = "Give the names with commas between, or a file with one on each line or a JSON list."
_FILE_NAME = re.compile(r"[^,]*(/[^,]*|\.(txt|csv|tsv|json|names))", re.IGNORECASE)
_NUMBERED = re.compile(r"""["']?(\d+)["']?(?:\s*[,;:|\t]\s*|\.?\s+)(\S.*)""")
_COLUMN_NAMES = (
    *("name", "class_name", "class name", "label_name", "display_name", "class", "label"),
    *("category", "names", "classes", "labels"),
)
#: ImageNet's short names have each of these twice.
_HOMONYMS = {"crane", "maillot"}


def class_file(given: object) -> Path | None:
    """The file that `classes` names, if it names one."""
    if isinstance(given, str) and not _FILE_NAME.fullmatch(given):
        with suppress(OSError):  # A list of names may be too long for a path.
            return Path(given) if Path(given).is_file() else None
        return None
    return Path(given).expanduser() if isinstance(given, str | os.PathLike) else None


def read_classes(given: Any, outputs: int | None, notify: Notify) -> list[str]:
    """The names in a list, a dict of names and numbers, a text with commas, or a file."""
    path = class_file(given)
    source = f"{Option('classes', path)}" if path else str(Option("classes"))
    with explained(f"Cannot read {source}", _FIX):
        if path:
            given = _from_file(path, outputs, notify)
        elif isinstance(given, str):
            given = _cells(given)
        if isinstance(given, set | frozenset):
            raise TypeError("a set has no order")
        names = _in_order(given) if isinstance(given, Mapping) else list(given)
        if any(isinstance(name, Iterable) and not isinstance(name, str) for name in names):
            raise TypeError("a name is itself a list")
    names = [" ".join(str(name).split()) for name in names]
    if len(names) < 2 or not all(names):
        raise InputError(f"{source} needs two or more names, none of them blank. {_FIX}")
    if twice := [name for name, n in Counter(names).items() if n > 1 and name not in _HOMONYMS]:
        raise InputError(f"{source} has {elide(map(repr, twice))} twice. Name each class once.")
    if path:
        notify(f"{path}: the classes are {elide((f'{i}={n}' for i, n in enumerate(names)), 6)}.")
    return names


def _from_file(path: Path, outputs: int | None, notify: Notify) -> Any:
    file = TextFile.open(path, notify)
    text = "".join(file.chunks()).strip()
    if path.suffix.lower() == ".json" or text.startswith(("{", '["', "[\n")):
        stored = json.loads(text)
        return stored.get("id2label", stored) if isinstance(stored, dict) else stored
    lines = [bare for line in text.split("\n") if (bare := line.strip().rstrip(",;\t "))]
    if len(lines) == 1:
        return _cells(lines[0], max(",;\t|", key=lines[0].count))
    if path.suffix.lower() in (".csv", ".tsv") and (named := _from_table(file, lines, notify)):
        return named
    for rows in (lines, lines[1:]):  # The first may be a header.
        matches = [match for row in rows if (match := _NUMBERED.fullmatch(row))]
        numbered = {int(match[1]): _unquoted(match[2]) for match in matches}
        if rows and any(sorted(numbered) == list(range(at, at + len(rows))) for at in (0, 1)):
            return [numbered[number] for number in sorted(numbered)]
    names = list(map(_unquoted, lines))
    has_header = names and names[0].casefold() in _COLUMN_NAMES and len(names) != outputs
    return names[1:] if has_header else names


def _from_table(file: TextFile, lines: list[str], notify: Notify) -> list[str] | None:
    """The names of a table that also has a column of their numbers."""
    # Imported here, so that other runs do not pay for loading pyarrow.
    from quantize_tool.inputs.tables.delimited import find_delimiter, read_delimited
    from quantize_tool.inputs.tables.numbers import read_numbers

    table = read_delimited(file, find_delimiter(lines) or "\t", _COLUMN_NAMES, notify)
    words = [column for column in table.columns if column.holds_words]
    numbers = [column for column in table.columns if column.holds_numbers]
    if not (words and numbers):
        return None
    named = table.named(_COLUMN_NAMES)
    (names,) = table.texts([named if named in words else words[0]])
    indices = read_numbers(table, [numbers[:1]])[0][:, 0].astype(int)
    if len(set(indices)) < len(indices):
        raise ValueError(f"{numbers[0]} does not number the classes")
    return _in_order(dict(zip(indices - (indices.min() == 1), names.to_pylist(), strict=True)))


def _cells(line: str, delimiter: str = ",") -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"') if len(name) > 1 and name[0] == name[-1] == '"' else name


def _in_order(names: Mapping[Any, Any]) -> list[Any]:
    """The names in order, from a dict of numbers to names or of names to numbers."""
    if all(isinstance(value, int) for value in names.values()):
        names = {number: name for name, number in names.items()}
    numbered = {int(number): name for number, name in names.items()}
    if sorted(numbered) != list(range(len(numbered))):
        raise ValueError("its numbers do not count up from 0")
    return [numbered[number] for number in sorted(numbered)]
