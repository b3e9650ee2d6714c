"""CSV, TSV and their relatives. pyarrow parses them, once the dialect and the header are known."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv as arrow_csv

from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables.headers import Record, TableLayout, find_layout, ragged_row
from quantize_tool.inputs.tables.quoting import SPACES, Piece, pieces
from quantize_tool.inputs.tables.table import Block, Table, no_rows
from quantize_tool.inputs.tables.text_files import TextFile

#: The comma is last because it also occurs inside the numbers and text of the others' files.
DELIMITERS = "\t;|,"
SAMPLE_LINES = 500
_EXCEL_HINT = re.compile(r'"?sep=(.)"?')


def read_delimited(
    file: TextFile, delimiter: str | None, known_names: Collection[str], notify: Notify
) -> Table:
    """The file as a table. `known_names` are lower-case words that mark a row as the header."""
    stated = _EXCEL_HINT.fullmatch("".join(file.first_lines(1)))
    delimiter = stated[1] if stated else delimiter or SPACES
    head = next(pieces(file, delimiter), None)
    records = _records(head)[bool(stated) :] if head else []
    if not records:
        raise no_rows(file.path)
    layout = find_layout(records, known_names, file.path, notify)
    header = layout.header and [name.lstrip("# ") for name in layout.header]
    read = partial(_blocks, file, delimiter, layout, notify)
    return Table(file.path, header or [None] * layout.width, read, notify)


def find_delimiter(lines: list[str]) -> str | None:
    """The delimiter that gives most lines the same number of cells."""
    shares = {}
    for delimiter in DELIMITERS:
        widths = Counter(map(len, split_lines(lines, delimiter)))
        total = max(widths.total(), 1)
        del widths[1]
        shares[delimiter] = max(widths.values(), default=0) / total
    enough = max(0.3, 0.7 * max(shares.values()))
    return next((delimiter for delimiter in shares if shares[delimiter] >= enough), None)


def split_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    """The lines' cells, for a trial in which bad quoting is no error."""
    quote = None if delimiter == "\t" else '"'
    with _any_cell_length():
        return list(csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True))


@contextmanager
def _any_cell_length() -> Iterator[None]:
    before = csv.field_size_limit(2**30)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _records(piece: Piece) -> list[Record]:
    """The first rows, which may differ in length as pyarrow's may not."""
    quote = '"' if piece.is_quoted else None
    reader = csv.reader(io.StringIO(piece.text), delimiter=piece.delimiter, quotechar=quote)
    records, line = [], 1
    with _any_cell_length():
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                records.append(Record(line, reader.line_num, cells))
            line = reader.line_num + 1
            if len(records) == SAMPLE_LINES:
                break
    return records


def _blocks(file: TextFile, delimiter: str, layout: TableLayout, notify: Notify) -> Iterator[Block]:
    repeats, header = 0, layout.header
    for piece in pieces(file, delimiter):
        piece = piece.from_line(layout.lines_above + 1)
        if piece.is_last:
            piece = _without_totals(piece, file.path, notify)
        if not piece.text:
            continue
        block = _parse(piece, layout.width, file.path)
        if header:
            is_header = block.rows_where(partial(_is_name, header))
            repeats += int(is_header.sum())
            block = block.without(is_header)
        yield block
    if repeats:
        notify(f"{file.path}: skipped {repeats} repeat(s) of the header.")


def _is_name(header: list[str], index: int, cells: pa.Array) -> NDArray[np.bool_]:
    return np.array(pc.equal(pc.utf8_trim_whitespace(cells), header[index]))


def _without_totals(piece: Piece, path: Path, notify: Notify) -> Piece:
    delimiter = re.escape(piece.delimiter)
    totals = rf'(?im)^ *"?(?:totals?|grand total|sum):?"? *(?:{delimiter}.*)?$'
    found = list(islice(re.finditer(totals, piece.text), 2))
    if len(found) != 1 or piece.text[found[0].end() :].strip(f' \n"{piece.delimiter}'):
        return piece
    notify(f"{path}: skipped line {piece.line_at(found[0].start())}, a row of totals.")
    return replace(piece, text=piece.text[: found[0].start()])


def _parse(piece: Piece, width: int, path: Path) -> Block:
    ragged: dict[str, int] = {}

    def note(row: arrow_csv.InvalidRow) -> str:
        ragged[row.text] = row.actual_columns
        return "skip"

    content, names = piece.text.encode(), [str(index) for index in range(width)]
    parsed = arrow_csv.read_csv(
        pa.BufferReader(content),
        arrow_csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
        arrow_csv.ParseOptions(
            delimiter=piece.delimiter,
            quote_char='"' if piece.is_quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=note,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if ragged:
        return _parse(_evened(piece, ragged, width, path), width, path)
    cells = [column.combine_chunks() for column in parsed.columns]
    lines = piece.first_line + np.arange(parsed.num_rows)
    if parsed.num_rows < piece.text.count("\n"):
        breaks = np.sum([np.array(pc.count_substring(each, "\n")) for each in cells], axis=0)
        lines += breaks.cumsum() - breaks
    return Block(cells, lines)


def _evened(piece: Piece, ragged: dict[str, int], width: int, path: Path) -> Piece:
    """The piece without blank rows and empty cells at a row's end. Other ragged rows raise."""
    repairs = {}
    for row, count in ragged.items():
        last_line = row.rpartition("\n")[2]
        kept, *extra = last_line.rsplit(piece.delimiter, max(count - width, 0))
        if not row.strip(f' \t"{piece.delimiter}'):
            repairs[row] = ""
        elif extra and all(cell.strip() in ("", '""') for cell in extra):
            repairs[last_line] = kept
        else:
            line = piece.line_at(f"\n{piece.text}".find(f"\n{row}\n"))
            raise ragged_row(path, line, count, width)
    lines = piece.text.split("\n")
    return replace(piece, text="\n".join(repairs.get(line, line) for line in lines))
