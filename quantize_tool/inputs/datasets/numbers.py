"""Read a table's cells as numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantize_tool.inputs.messages import Notify
from quantize_tool.support.errors import InputError

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\u2013", "\u2014"}
_FAILED_CALCULATION = re.compile(r"(?i:[-+]?inf(inity)?)|#[A-Z/0]+[!?]")
_TRUTH = {"true": "1", "false": "0"}
#: The minus sign of typeset text, and the spaces and apostrophes that group thousands.
_PLAIN = str.maketrans({"\u2212": "-", **dict.fromkeys("\u00a0\u202f\u2009'\u2019", " ")})


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} ]\d{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


_WITH_POINT, _WITH_COMMA = _pattern(".", ","), _pattern(",", ".")


@dataclass(frozen=True, eq=False)
class Column:
    path: Path
    #: Counted from 1.
    number: int
    #: None in a file without a header.
    name: str | None
    cells: Sequence[str]
    lines: Sequence[int]

    @property
    def key(self) -> str | None:
        return None if self.name is None else self.name.casefold()

    def __str__(self) -> str:
        return f"column '{self.name}'" if self.name else f"column {self.number}"

    def place(self, row: int) -> str:
        return f"Line {self.lines[row]} of {self.path}, {self},"

    def require_values(self, *, allow_words: bool = False) -> None:
        """With `allow_words`, "None" and "NA" are text like any other."""
        for row, cell in enumerate(self.cells):
            if not cell or (not allow_words and is_missing(cell)):
                found = f" ('{cell}')" if cell else ""
                raise InputError(
                    f"{self.place(row)} has no usable value{found}. Fill or remove the row."
                )


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING or bool(_FAILED_CALCULATION.fullmatch(cell))


def looks_numeric(cell: str) -> bool:
    plain = _plain(cell)
    return bool(_WITH_POINT.fullmatch(plain) or _WITH_COMMA.fullmatch(plain))


def read_numbers(columns: Sequence[Column], notify: Notify) -> list[NDArray[np.float32]]:
    """The columns are read together, because one decimal mark holds for the whole file."""
    quick = [_read_quickly(column) for column in columns]
    if all(values is not None for values in quick):
        return [values for values in quick if values is not None]
    for column in columns:
        column.require_values()
    decimal_comma = _uses_decimal_comma(columns)
    if decimal_comma:
        notify(f"{columns[0].path}: read commas as decimal marks.")
    return [_read_carefully(column, decimal_comma) for column in columns]


def _plain(cell: str) -> str:
    return _TRUTH.get(cell.lower()) or cell.translate(_PLAIN).strip()


def _read_quickly(column: Column) -> NDArray[np.float32] | None:
    with suppress(ValueError), np.errstate(over="ignore"):
        values = np.array(column.cells, dtype=np.float64).astype(np.float32)
        if np.isfinite(values).all():
            return values
    return None


def _uses_decimal_comma(columns: Sequence[Column]) -> bool:
    """The first number that reads only one way decides. 1,234 reads both ways."""
    unclear = None
    for column in columns:
        for row, cell in enumerate(map(_plain, column.cells)):
            with_point, with_comma = _WITH_POINT.fullmatch(cell), _WITH_COMMA.fullmatch(cell)
            if bool(with_point) != bool(with_comma):
                return bool(with_comma)
            if with_point and "," in cell and unclear is None:
                unclear = f"{column.place(row)} holds '{cell}'"
    if unclear:
        raise InputError(
            f"{unclear}, where the comma may mark decimals or thousands. Save the numbers with a "
            "decimal point and no thousands separator."
        )
    return False


def _read_carefully(column: Column, decimal_comma: bool) -> NDArray[np.float32]:
    pattern, group = (_WITH_COMMA, ".") if decimal_comma else (_WITH_POINT, ",")
    values, largest = [], float(np.finfo(np.float32).max)
    for row, cell in enumerate(column.cells):
        plain = _plain(cell)
        if not pattern.fullmatch(plain):
            if looks_numeric(cell):
                problem = "whose decimal mark differs from the rest. Use one mark throughout."
            else:
                problem = "which is text. Remove the column, or use a model with a tokenizer."
                if any(map(looks_numeric, column.cells)) or re.search(r"\d", cell):
                    problem = "which is not a plain number. Correct it, or remove the row."
            raise InputError(f"{column.place(row)} holds '{cell[:40]}', {problem}")
        values.append(float(plain.replace(group, "").replace(" ", "").replace(",", ".")))
        if abs(values[-1]) > largest:
            raise InputError(
                f"{column.place(row)} holds '{cell}', too large for float32. Scale it."
            )
    return np.array(values, dtype=np.float32)
