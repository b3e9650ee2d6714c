"""Where a table starts in a file that a person or a spreadsheet wrote, and what its header is."""

import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.inputs.tables.notation import is_missing, looks_numeric
from quantize_tool.support.errors import InputError

_MAX_TITLE_ROWS = 20
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")


@dataclass(frozen=True)
class Record:
    first_line: int
    last_line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The cells, less the empty ones that spreadsheets add at the end of a row."""
        return next(size for size in range(len(self.cells), 0, -1) if self.cells[size - 1])


@dataclass(frozen=True)
class TableLayout:
    width: int
    header: list[str] | None
    #: How many lines come before the data.
    lines_above: int


def find_layout(
    records: list[Record], known_names: Collection[str], path: Path, notify: Notify
) -> TableLayout:
    """The layout, from the first records that are not blank. `known_names` mark the header."""
    width = _usual_width(records)
    start = _title_rows(records, width, known_names)
    if start:
        notify(f"{path}: skipped {start} title row(s) at its top.")
    first = records[start]
    if not _is_header(records[start:], known_names):
        return TableLayout(width, None, first.first_line - 1)
    names_a_role = any(cell.casefold() in known_names for cell in first.cells)
    # With a name too few, as R writes, the label's name may stand over another column.
    if first.width > width or (len(first.cells) < width and names_a_role):
        raise ragged_row(path, first.first_line, first.width, width)
    notify(f"{path}: line {first.first_line} is the header ({elide(first.cells, 4)[:80]}).")
    return TableLayout(width, [*first.cells, *[""] * width][:width], first.last_line)


def ragged_row(path: Path, line: int, cells: int, width: int) -> InputError:
    return InputError(
        f"Line {line} of {path} has {cells} cell(s) where the others have {width}. Correct or "
        "remove it, and quote any text that holds the delimiter."
    )


def _usual_width(records: list[Record]) -> int:
    """The most common count of cells, less the columns at the end that no such row fills."""
    counts = Counter(len(record.cells) for record in records)
    usual = max(counts, key=lambda count: (counts[count] * (count > 1 or len(records) > 20), count))
    return max(record.width for record in records if len(record.cells) == usual)


def _title_rows(records: list[Record], width: int, known_names: Collection[str]) -> int:
    """How many rows are titles. One that may be data is none unless a header follows it."""
    count = 0
    while count < min(_MAX_TITLE_ROWS, len(records) - 1) and records[count].width != width:
        count += 1
    if _is_header(records[count:], known_names):
        return count
    return count if all(_is_lone_text(row) for row in records[:count]) else 0


def _is_lone_text(row: Record) -> bool:
    # With exactly one empty cell after it, it may be a sentence that lacks its label.
    return row.width == 1 and len(row.cells) != 2 and not looks_numeric(row.cells[0])


def _is_header(rows: list[Record], known_names: Collection[str]) -> bool:
    first, below = rows[0].cells, [row.cells for row in rows[1:]]
    if _is_pandas_header(first, below):
        return True
    above_numbers, above_classes = [], []
    for index, cell in enumerate(first):
        values = [row[index] for row in below if index < len(row) and row[index]]
        if cell.casefold() in known_names and values.count(cell) <= len(values) // 10:
            return True
        if values and sum(map(looks_numeric, values[:50])) > len(values[:50]) / 2:
            above_numbers.append(cell)
        elif values and len(set(values)) <= len(values) / 4:
            above_classes.append(cell not in values)
    if above_numbers:
        words = [cell for cell in above_numbers if not is_missing(cell)]
        # A sentence beside "about 3" is a row with a bad number, which must not vanish.
        has_sentence = any(len(cell.split()) > 2 for cell in first if cell not in above_numbers)
        is_data = has_sentence and any(map(str.isdigit, "".join(words)))
        return bool(words) and not is_data and not any(map(looks_numeric, words))
    return any(above_classes) or _names_sentences(first, below)


def _names_sentences(first: list[str], below: list[list[str]]) -> bool:
    """Whether the row is bare words, above several columns of sentences, as en,de is."""
    columns = itertools.zip_longest(*below[:50], fillvalue="")
    shares = (sum(len(cell.split()) > 2 for cell in cells) / len(cells) for cells in columns)
    has_sentences = sum(share > 0.8 for share in shares) > 1
    return has_sentences and all(_NAME.fullmatch(cell) for cell in first if cell)


def _is_pandas_header(first: list[str], below: list[list[str]]) -> bool:
    """Whether the row is pandas' 0, 1, 2, and not data that counts up or repeats that row."""
    named = [cell for cell in first if cell]
    if not below or named != [str(index) for index in range(len(named))]:
        return False
    if not all(cell.isdecimal() for cell in below[0] if cell):
        return len(named) > 2 or not all(map(looks_numeric, filter(None, below[0])))
    second = [int(cell) for cell in below[0] if cell] or [0]
    counts_up = second == list(range(second[0], second[0] + len(named)))
    return len(named) > 2 and not counts_up and first not in below
