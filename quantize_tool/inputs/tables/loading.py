"""Choose the reader for a table, and what its columns become."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pyarrow as pa

from quantize_tool.inputs import limits
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.file_kinds import FileKind
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables import conll
from quantize_tool.inputs.tables.delimited import SAMPLE_LINES, find_delimiter, read_delimited
from quantize_tool.inputs.tables.json_documents import is_json_document, read_json_document
from quantize_tool.inputs.tables.numeric_data import argument_columns, numeric_data
from quantize_tool.inputs.tables.prose import delimiter_in_prose, read_lines
from quantize_tool.inputs.tables.question_data import question_columns, question_data
from quantize_tool.inputs.tables.roles import known_names
from quantize_tool.inputs.tables.table import Table
from quantize_tool.inputs.tables.tagging_data import tagging_data
from quantize_tool.inputs.tables.text_data import text_data
from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.inputs.tables.tokenizing import reads_spans
from quantize_tool.inputs.tables.typed_formats import read_json_lines, read_parquet
from quantize_tool.support.errors import InputError, first_line


def read_table(path: Path, kind: FileKind, options: DataOptions, notify: Notify) -> LoadedData:
    with opened_table(path, kind, options, notify) as table:
        if options.tokenizer is None or is_tokenized(table, options):
            return numeric_data(table, options)
        return _for_a_tokenizer(table, options)


def is_tokenized(table: Table, options: DataOptions) -> bool:
    return bool(argument_columns(table, options)) and not options.text_column


@contextmanager
def opened_table(
    path: Path, kind: FileKind, options: DataOptions, notify: Notify
) -> Iterator[Table]:
    """The table, whose cells the block may find to be bad."""
    limits.check_table(path, path.stat().st_size)
    try:
        # A table is read more than once, but each thing is said once.
        yield _open(path, kind, options, cache(notify))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise InputError(
            f"Cannot read {path} ({first_line(error)}). Give each column values of one type."
        ) from error


def _for_a_tokenizer(table: Table, options: DataOptions) -> LoadedData:
    if reads_spans(options, "tagging", table.notify):
        return tagging_data(table, options)
    if reads_spans(options, "question-answering", table.notify):
        if columns := question_columns(table, options):
            return question_data(table, columns, options)
        table.notify(f"{table.path} has no question and context, so no answer is compared as text.")
    return text_data(table, options)


def _open(path: Path, kind: FileKind, options: DataOptions, notify: Notify) -> Table:
    suffix = path.suffix.lower()
    if kind is FileKind.PARQUET or suffix == ".parquet":
        return read_parquet(path, notify)
    file, names = TextFile.open(path, notify), known_names(options)
    lines = file.first_lines(SAMPLE_LINES)
    may_be_document = options.task in ("tagging", "question-answering") or suffix == ".json"
    may_be_document |= "json" in suffix and "".join(lines[:1]).lstrip().startswith("[")
    if options.tokenizer is not None and may_be_document and is_json_document(lines):
        return read_json_document(file, notify)
    holds_objects = bool(lines) and all(line.startswith('{"') and "}" in line for line in lines)
    if "json" in suffix or holds_objects:
        return read_json_lines(file, notify)
    if options.task == "tagging" and options.tokenizer is not None:
        tags = options.class_names or ()
        if suffix in conll.SUFFIXES or (suffix != ".csv" and conll.is_conll(lines, tags)):
            return conll.read_conll(file, lines, tags, names, notify)
    if options.tokenizer is None:
        return read_delimited(file, find_delimiter(lines), names, notify)
    choices = options.text_column, options.label_column, options.target_column
    names_columns = any(choice not in (None, "none") for choice in choices)
    if suffix in (".csv", ".tsv", ".tab") or names_columns:
        return read_delimited(file, _delimiter_for_text(lines, suffix, names), names, notify)
    if delimiter := delimiter_in_prose(lines, names):
        return read_delimited(file, delimiter, names, notify)
    return read_lines(file, names, notify)


def _delimiter_for_text(lines: list[str], suffix: str, names: set[str]) -> str:
    """The delimiter, or for a table of one column a tab, which leaves it whole."""
    may_be_prose = suffix in (".tsv", ".tab")
    return (delimiter_in_prose(lines, names) if may_be_prose else find_delimiter(lines)) or "\t"
