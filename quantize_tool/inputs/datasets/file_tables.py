"""Open a table whose rows are images or recordings: their paths, or in Parquet their content."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from quantize_tool.inputs.datasets import image_files
from quantize_tool.inputs.datasets.recordings import AUDIO_SUFFIXES
from quantize_tool.inputs.datasets.sample_files import Embedded, File, locate
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.file_kinds import FileKind, file_kind
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables.delimited import SAMPLE_LINES, find_delimiter, read_delimited
from quantize_tool.inputs.tables.notation import looks_numeric
from quantize_tool.inputs.tables.roles import known_names
from quantize_tool.inputs.tables.table import Column, Table, is_text
from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.inputs.tables.typed_formats import read_json_lines, read_parquet

_SUFFIXES = (*image_files.SUFFIXES, *AUDIO_SUFFIXES)
_FILE_NAME = re.compile(rf"\w\)?({'|'.join(map(re.escape, _SUFFIXES))})(?![\w.])", re.IGNORECASE)


def open_if_of_files(path: Path, options: DataOptions, notify: Notify) -> Table | None:
    """The table, if it has a column of files. Otherwise nothing is said, as it is read again."""
    table = _open(path, options, lambda _: None)
    if table is None or not any(map(holds_files, table.columns)):
        return None
    numbers = sum(
        len(column.sample[0]) if column.holds_lists else column.holds_numbers
        for column in table.columns
    )
    # A file's name may stand beside the features that were taken from it.
    is_of_features = options.features and options.features <= numbers
    return None if is_of_features else _open(path, options, notify)


def _open(path: Path, options: DataOptions, notify: Notify) -> Table | None:
    if file_kind(path) is FileKind.PARQUET:
        return read_parquet(path, notify)
    file = TextFile.open(path, notify)
    lines = [line.strip() for line in file.first_lines(SAMPLE_LINES)]
    if not (rows := [line for line in lines if _FILE_NAME.search(line)]):
        return None
    if lines[0].startswith("{"):
        return read_json_lines(file, notify)
    # A lone path may hold spaces.
    is_list = all(re.fullmatch(r"[^,;\t|]*", row) and _ends_with_its_file(row) for row in rows)
    delimiter = "\t" if is_list else find_delimiter(lines)
    # Whatever its words, a full row that names no file is the header if it comes just before those.
    first = lines.index(rows[0])
    above = _cells(lines[first - 1], delimiter) if first else []
    is_full = len(above) >= len(_cells(rows[0], delimiter))
    header = {cell for cell in above if is_full and not looks_numeric(cell)}
    return read_delimited(file, delimiter, known_names(options) | header, notify)


def _ends_with_its_file(row: str) -> bool:
    return [found.end() for found in _FILE_NAME.finditer(row.strip('"'))] == [len(row.strip('"'))]


def _cells(line: str, delimiter: str | None) -> list[str]:
    return [bare for cell in line.split(delimiter) if (bare := cell.strip(' "').casefold())]


def holds_files(column: Column) -> bool:
    kind = column.sample.type
    if is_text(kind):
        named = sum(cell.lower().endswith(_SUFFIXES) for cell in column.sample.to_pylist())
        return named > len(column.sample) / 2
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type  # Of no type, if every row has only a path.
    return kind in (pa.binary(), pa.large_binary(), pa.null())


def files_in(table: Table, column: Column) -> list[File]:
    cells = list(_contents(table, column))
    listed = [(place, cell) for place, cell in cells if isinstance(cell, str)]
    paths = iter(locate([cell for _, cell in listed], [place for place, _ in listed], table.path))
    return [
        next(paths) if isinstance(cell, str) else Embedded(f"in {_lowered(place)}", cell)
        for place, cell in cells
    ]


def _lowered(place: str) -> str:
    return place[0].lower() + place[1:].removesuffix(",")


def _contents(table: Table, column: Column) -> Iterator[tuple[str, str | bytes]]:
    """Each row's place, with its file's path or content."""
    for block in table.blocks():
        for row, cell in enumerate(block.cells[column.index].to_pylist()):
            if isinstance(cell, dict):
                cell = cell["bytes"] or cell.get("path")
            if not cell:
                raise table.no_value(block, row, column)
            yield table.place(block, row, column), cell
