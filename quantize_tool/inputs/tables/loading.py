"""Choose the reader for a table, and what its columns become."""

from functools import cache
from pathlib import Path

import pyarrow as pa

from quantize_tool.inputs import limits
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.file_kinds import FileKind
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables.delimited import SAMPLE_LINES, find_delimiter, read_delimited
from quantize_tool.inputs.tables.numeric_data import argument_columns, numeric_data
from quantize_tool.inputs.tables.prose import delimiter_in_prose, read_lines
from quantize_tool.inputs.tables.roles import known_names
from quantize_tool.inputs.tables.table import Table
from quantize_tool.inputs.tables.text_data import text_data
from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.inputs.tables.typed_formats import read_json_lines, read_parquet
from quantize_tool.support.errors import InputError, first_line


def read_table(path: Path, kind: FileKind, options: DataOptions, notify: Notify) -> LoadedData:
    limits.check_table(path, path.stat().st_size)
    try:
        # A table is read more than once, but each thing is said once.
        table = _open(path, kind, options, cache(notify))
        is_tokenized = bool(argument_columns(table, options)) and not options.text_column
        if options.tokenizer is None or is_tokenized:
            return numeric_data(table, options)
        return text_data(table, options)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise InputError(
            f"Cannot read {path} ({first_line(error)}). Give each column values of one type."
        ) from error


def _open(path: Path, kind: FileKind, options: DataOptions, notify: Notify) -> Table:
    suffix = path.suffix.lower()
    if kind is FileKind.PARQUET or suffix == ".parquet":
        return read_parquet(path, notify)
    file, names = TextFile.open(path, notify), known_names(options)
    lines = file.first_lines(SAMPLE_LINES)
    holds_objects = bool(lines) and all(line.startswith('{"') and "}" in line for line in lines)
    if "json" in suffix or holds_objects:
        return read_json_lines(file, notify)
    if options.tokenizer is None:
        return read_delimited(file, find_delimiter(lines), names, notify)
    names_columns = options.text_column or options.label_column not in (None, "none")
    if suffix != ".txt" or names_columns:
        return read_delimited(file, _delimiter_for_text(lines, suffix, names), names, notify)
    if delimiter := delimiter_in_prose(lines, names):
        return read_delimited(file, delimiter, names, notify)
    return read_lines(file, names, notify)


def _delimiter_for_text(lines: list[str], suffix: str, names: set[str]) -> str:
    """The delimiter, or for a table of one column a tab, which leaves it whole."""
    may_be_prose = suffix in (".tsv", ".tab")
    return (delimiter_in_prose(lines, names) if may_be_prose else find_delimiter(lines)) or "\t"
