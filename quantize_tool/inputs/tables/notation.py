"""The ways in which people write a number, or the lack of one."""

import re

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\u2013", "\u2014"}
_FAILED_CALCULATION = re.compile(r"(?i:[-+]?inf(inity)?)|#[A-Z/0]+[!?]")
_TRUTH = {"true": "1", "false": "0"}
#: The minus sign of typeset text, and the spaces and apostrophes that group thousands.
_PLAIN = str.maketrans({"\u2212": "-", **dict.fromkeys("\u00a0\u202f\u2009'\u2019", " ")})
#: East Asian keyboards type the full-width forms of ASCII.
_PLAIN |= {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} ]\d{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def number_in(cell: str, decimal_mark: str) -> float | None:
    plain = _TRUTH.get(cell.lower()) or cell.translate(_PLAIN).strip()
    if not _PATTERNS[decimal_mark].fullmatch(plain):
        return None
    group = "," if decimal_mark == "." else "."
    return float(plain.replace(group, "").replace(" ", "").replace(",", "."))


def possible_marks(cell: str) -> list[str]:
    """The decimal marks with which the cell is a number."""
    return [mark for mark in _PATTERNS if number_in(cell, mark) is not None]


def looks_numeric(cell: str) -> bool:
    return bool(possible_marks(cell))


def is_set(flag: object) -> bool:
    """Whether a flag is on, be it a boolean, a number or the text of either."""
    return number_in(str(flag), ".") == 1


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING or bool(_FAILED_CALCULATION.fullmatch(cell))
