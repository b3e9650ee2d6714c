"""Find the table among a file's records: its header, its rows and its columns."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from quantize_tool.inputs.datasets.delimited import Record
from quantize_tool.inputs.datasets.numbers import Column, is_missing, looks_numeric
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.support.errors import InputError

_MAX_TITLE_ROWS = 20
_SAMPLE_ROWS = 200
_TOTAL_WORDS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[Column]
    #: The lower-case names of the columns left out for having no values.
    empty_names: tuple[str | None, ...]

    def named(self, names: tuple[str, ...]) -> Column | None:
        """The column with the earliest of these lower-case names."""
        return next((each for name in names for each in self.columns if each.key == name), None)

    def chosen(self, flag: str, choice: str) -> Column:
        column = self.named((choice.strip().casefold(),))
        numbered = (each for each in self.columns if str(each.number) == choice)
        if column := column or next(numbered, None):
            return column
        raise InputError(
            f"{flag} {choice} matches nothing in {self.path}, which has {elide(self.columns, 8)}. "
            "Give a column's name, or its number counted from 1."
        )


def find_table(records: list[Record], path: Path, known_names: set[str], notify: Notify) -> Table:
    """`known_names` are lower-case words that mark a row as the header."""
    width = _usual_width(records)
    start = _title_rows(records, width, known_names)
    if start:
        notify(f"{path}: skipped {start} title row(s), from '{records[0].cells[0][:40]}' on.")
    header, rows = None, records[start:]
    if _is_header(rows, known_names):
        header = rows[0].cells
        notify(f"{path}: line {rows[0].line} is the header ({elide(header, 4)[:80]}).")
        body = [row for row in rows if row.cells != header]
        if repeats := len(rows) - len(body) - 1:
            notify(f"{path}: skipped {repeats} repeat(s) of the header.")
        rows = body
    totals = [row for row in rows if row.cells[0].casefold().rstrip(":") in _TOTAL_WORDS]
    if totals and totals == rows[-1:]:
        notify(f"{path}: skipped line {rows[-1].line}, a row of totals.")
        rows = rows[:-1]
    if not rows:
        raise InputError(f"{path} has a header but no rows. Check that it is the right file.")
    for row in (records[start], *rows):
        if any(row.cells[width:]) or (len(row.cells) < width and row is not records[start]):
            raise InputError(
                f"Line {row.line} of {path} has {_width(row)} cell(s) where the others have "
                f"{width}. Correct or remove it, and quote any text that holds the delimiter."
            )
    lines = [row.line for row in rows]
    names = _padded(header or [], width)
    cells = zip(*(_padded(row.cells, width) for row in rows), strict=True)
    columns = [
        Column(path, index + 1, names[index].lstrip("# ") if header else None, values, lines)
        for index, values in enumerate(cells)
    ]
    if empty := [column for column in columns if not any(column.cells)]:
        notify(f"{path}: left out the empty {elide(empty)}.")
    return Table(
        path, [column for column in columns if any(column.cells)], tuple(each.key for each in empty)
    )


def _width(record: Record) -> int:
    """Without the empty cells that spreadsheets add at the end of a row."""
    width = len(record.cells)
    while not record.cells[width - 1]:
        width -= 1
    return width


def _usual_width(records: list[Record]) -> int:
    """The most common count of cells, less the columns at the end that no such row fills."""
    counts = Counter(len(record.cells) for record in records)
    usual = max(counts, key=lambda count: (counts[count] * (count > 1 or len(records) > 20), count))
    return max(_width(record) for record in records if len(record.cells) == usual)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells if len(cells) == width else [*cells, *[""] * width][:width]


def _title_rows(records: list[Record], width: int, known_names: set[str]) -> int:
    """A row that may be data is never called a title unless a header follows it."""
    count = 0
    while count < min(_MAX_TITLE_ROWS, len(records) - 1) and _width(records[count]) != width:
        count += 1
    if _is_header(records[count:], known_names):
        return count
    return count if all(_is_lone_text(row) for row in records[:count]) else 0


def _is_lone_text(row: Record) -> bool:
    # With exactly one empty cell after it, it may be a sentence that lacks its label.
    return _width(row) == 1 and len(row.cells) != 2 and not looks_numeric(row.cells[0])


def _is_header(rows: list[Record], known_names: set[str]) -> bool:
    first, below = rows[0].cells, [row.cells for row in rows[1 : _SAMPLE_ROWS + 1]]
    named = [cell for cell in first if cell]
    if len(named) > 2 and named == [str(index) for index in range(len(named))]:
        return not all(cell.isdecimal() for cell in below[0]) if below else False  # From pandas.
    above_numbers, above_classes = [], []
    for index, cell in enumerate(first):
        values = [row[index] for row in below if index < len(row) and row[index]]
        if cell.casefold() in known_names and values.count(cell) <= len(values) // 10:
            return True
        if values and sum(map(looks_numeric, values)) > len(values) / 2:
            above_numbers.append(cell)
        elif values and len(set(values)) <= len(values) / 4:
            above_classes.append(all(row.cells[index : index + 1] != [cell] for row in rows[1:]))
    if above_numbers:
        words = [cell for cell in above_numbers if not is_missing(cell)]
        return bool(words) and not any(map(looks_numeric, words))
    return any(above_classes)
