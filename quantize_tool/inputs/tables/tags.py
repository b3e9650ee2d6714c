"""Lists of words or tags in a cell, and tags as the model's classes."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.messages import elide
from quantize_tool.inputs.tables.table import Column, Table
from quantize_tool.inputs.tables.typed_formats import stored_names
from quantize_tool.support.batches import IGNORED_LABEL
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++"""
#: As pandas writes a list to CSV, and as it writes an array, without the commas.
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})\s*+,?\s*+)*+\]")
_NUMBER = re.compile(r"-?\d+(?:\.0*)?")
#: For each prefix, those that say most of it in a model that lacks it.
_PLAINER = {"S": "BI", "U": "SBI", "E": "I", "L": "EI", "B": "I", "I": ""}


def listed(cell: Any) -> list[str] | None:
    """The items of a list, or of a text that spells one. None for any other cell."""
    if isinstance(cell, str) and _LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError):
            cell = list(map(_unquoted, re.findall(_ITEM, cell)))
    if not isinstance(cell, list):
        return None
    return ["" if item is None else str(item).strip() for item in cell]


def _unquoted(item: str) -> Any:
    """JSON first, as Python would leave its two halves of an emoji apart."""
    try:
        return json.loads(item)
    except ValueError:
        return ast.literal_eval(item)


def items(cell: Any) -> list[str]:
    found = listed(cell)
    return ("" if cell is None else str(cell)).split() if found is None else found


class TagColumn:
    """Turns the tags of one column, names or numbers, into the model's classes."""

    def __init__(self, table: Table, column: Column, options: DataOptions) -> None:
        self.column, self._table, self._options = column, table, options
        self._stored = stored_names(table, column)
        names = list(enumerate(options.class_names or ()))
        self._classes = {name.casefold(): n for n, name in names} | {name: n for n, name in names}
        self._known: dict[str, int] = {}

    @property
    def known_share(self) -> float:
        """The share of its first tags that are names of the model's classes."""
        tags = [self._name(tag) for cell in self.column.sample.to_pylist() for tag in items(cell)]
        return sum(self._class(tag) is not None for tag in tags) / max(len(tags), 1)

    def _name(self, tag: str) -> str:
        is_stored = tag.isdecimal() and int(tag) < len(self._stored)
        return self._stored[int(tag)] if is_stored and self._classes else tag

    def _class(self, name: str) -> int | None:
        prefix, _, kind = name.partition("-")
        plainer = [f"{x}-{kind}" for x in _PLAINER[prefix]] + [kind] if prefix in _PLAINER else []
        spellings = (each for x in (name, *plainer) for each in (x, x.casefold()))
        return next((self._classes[x] for x in spellings if x in self._classes), None)

    def number(self, tag: str, place: str) -> int:
        if tag not in self._known:
            self._known[tag] = self._read(self._name(tag), place)
        return self._known[tag]

    def _read(self, name: str, place: str) -> int:
        names, path = self._options.class_names or [], self._table.path
        if (found := self._class(name)) is not None:
            if names[found] != name:
                self._table.notify(f"{path}: read the tag '{name}' as the model's {names[found]}.")
            return found
        if not _NUMBER.fullmatch(name):
            fix = f"The model's are {elide(names, 12)}. Rename it, or score without the tags"
            if not names:
                fix = f"The model's have no names. Give them with {Option('classes')}, or add"
            raise InputError(
                f"{place} has the tag '{name[:40]}', which the model does not. {fix} "
                f"({Option('label_column', 'none')})."
            )
        number, count = int(float(name)), len(names) or self._options.outputs
        if number != IGNORED_LABEL and not 0 <= number < (count or number + 1):
            raise InputError(
                f"{place} has the tag {number}, but the model has {count} tags, numbered from 0. "
                "Check the tags and the model."
            )
        if names:
            order = elide((f"{index}={name}" for index, name in enumerate(names)), 9)
            self._table.notify(
                f"{path}: the tags are numbers, and are taken in the model's order: {order}. "
                "If the data has another order, write them as names."
            )
        return number
