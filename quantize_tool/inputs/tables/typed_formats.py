"""JSON Lines and Parquet, whose columns have names and types of their own."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json
from pyarrow import parquet

from quantize_tool.inputs import limits
from quantize_tool.inputs.file_kinds import FileKind, explaining_damage, file_kind
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.inputs.tables.table import Block, Column, Table, no_rows
from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.support.errors import InputError

_BLOCK_BYTES = 2**22
_JSON_FIX = (
    "Write one JSON object on each line, with values of one type for each key, as pandas' "
    "to_json(orient='records', lines=True) does."
)


def read_parquet(path: Path, notify: Notify) -> Table:
    with explaining_damage(path), path.open("rb") as file:
        stored = parquet.ParquetFile(file)
        names, facts = stored.schema_arrow.names, stored.metadata
        groups = [facts.row_group(index) for index in range(facts.num_row_groups)]
        # Repeated values are stored in almost no bytes, but each takes four once read.
        values = sum(g.column(index).num_values for g in groups for index in range(g.num_columns))
        size = max(sum(group.total_byte_size for group in groups), 4 * values)
    limits.check_table(path, size)
    batch_rows = max(1, _BLOCK_BYTES * facts.num_rows // max(size, 1))

    def read() -> Iterator[Block]:
        row = 1
        with explaining_damage(path), path.open("rb") as file:
            stored = parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
            for batch in stored.iter_batches(batch_rows, use_threads=False):
                yield Block(list(map(_decoded, batch.columns)), row + np.arange(batch.num_rows))
                row += batch.num_rows

    return Table(path, names, read, notify, unit="Row")


def stored_names(table: Table, column: Column) -> list[str]:
    """The names that Hugging Face datasets keeps in a Parquet file for a column's numbers."""
    if file_kind(table.path) is FileKind.PARQUET:
        with suppress(KeyError, TypeError, ValueError):
            facts = json.loads(parquet.read_schema(table.path).metadata[b"huggingface"])
            feature = facts["info"]["features"][column.name]
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return list(map(str, inner["names"]))
    return []


def _decoded(cells: pa.Array) -> pa.Array:
    """A plain array: pandas stores its categories as a dictionary, and Polars its text as views."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    return cells.cast(pa.string()) if pa.types.is_string_view(cells.type) else cells


def read_json_lines(file: TextFile, notify: Notify) -> Table:
    first = next(_json_chunks(file), None)
    if first is None:
        raise no_rows(file.path)
    names = first[0].column_names

    def read() -> Iterator[Block]:
        for parsed, lines in _json_chunks(file):
            if late := [name for name in parsed.column_names if name not in names]:
                notify(f"{file.path}: left out {elide(late)}, which its first rows lack.")
            found = dict(zip(parsed.column_names, parsed.columns, strict=True))
            cells = [
                found[name].combine_chunks() if name in found else pa.nulls(len(lines))
                for name in names
            ]
            yield Block(cells, np.array(lines))

    return Table(file.path, names, read, notify)


def _json_chunks(file: TextFile) -> Iterator[tuple[pa.Table, list[int]]]:
    start = 1
    for chunk in file.chunks():
        texts = {line: text for line, text in enumerate(chunk.split("\n"), start) if text.strip()}
        start += chunk.count("\n")
        if not texts:
            continue
        try:
            parsed = _parse_json("\n".join(texts.values()).encode())
        except pa.ArrowException as error:
            line = list(texts)[_first_bad_line(list(texts.values()))]
            cause = re.sub(r" in row \d+$", "", str(error))[:200]
            raise InputError(
                f"Cannot read line {line} of {file.path} ({cause}). {_JSON_FIX}"
            ) from error
        if parsed.num_rows != len(texts):
            raise InputError(f"{file.path} is not JSON Lines. {_JSON_FIX}")
        yield parsed, list(texts)


def _first_bad_line(texts: list[str]) -> int:
    """The index of the first line that pyarrow refuses, which its own error does not always say."""

    def fails_by(index: int) -> bool:
        try:
            _parse_json("\n".join(texts[: index + 1]).encode())
        except pa.ArrowException:
            return True
        return False

    return bisect_left(range(len(texts)), True, key=fails_by)


def _parse_json(content: bytes) -> pa.Table:
    options = arrow_json.ReadOptions(block_size=len(content) + 1, use_threads=False)
    parsed = arrow_json.read_json(pa.BufferReader(content), options)
    if dates := [field.name for field in parsed.schema if pa.types.is_timestamp(field.type)]:
        as_text = arrow_json.ParseOptions(pa.schema(dict.fromkeys(dates, pa.string())))
        again = arrow_json.read_json(pa.BufferReader(content), options, as_text)
        return again.select(parsed.column_names)
    return parsed
