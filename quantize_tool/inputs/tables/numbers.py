"""A table's columns as arrays of numbers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quantize_tool.inputs.tables.notation import is_missing, number_in, possible_marks
from quantize_tool.inputs.tables.table import Block, Column, Table, is_list, is_number, is_text
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_LARGEST = float(np.finfo(np.float32).max)


class _NotPlain(Exception):
    """A cell cannot be read until the file's decimal mark is known."""


def read_numbers(table: Table, groups: Sequence[Sequence[Column]]) -> list[NDArray[Any]]:
    """For each group, its columns side by side in float32. A lone column of lists keeps its shape.

    The groups are read together, because one decimal mark holds for the whole file.
    """
    with suppress(_NotPlain):
        return _read(table, groups, None)
    return _read(table, groups, _decimal_mark(table, [each for group in groups for each in group]))


def read_lists(table: Table, column: Column) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """A column of lists of any lengths: their items end to end, and each list's length."""
    inner, items, lengths = replace(column, sample=column.sample.flatten()), [], []
    for block in table.blocks():
        cells = block.cells[column.index]
        counts = np.array(pc.list_value_length(cells).fill_null(0), np.int64)
        if not counts.all():
            raise table.no_value(block, int(counts.argmin()), column)
        flat = Block([cells.flatten()] * len(block.cells), block.lines.repeat(counts))
        items.append(_numbers(table, flat, inner, ".", in_list=True))
        lengths.append(counts)
    values = np.concatenate(items)
    return values.astype(np.float32) if values.dtype == np.float64 else values, np.hstack(lengths)


def _read(table: Table, groups: Sequence[Sequence[Column]], mark: str | None) -> list[NDArray[Any]]:
    arrays: dict[int, NDArray[Any]] = {}
    for block in table.blocks():
        for number, group in enumerate(groups):
            parts = [_numbers(table, block, column, mark) for column in group]
            if len(group) == 1 and group[0].holds_lists:
                rows = parts[0]
            else:
                rows = np.hstack([each.reshape(len(each), -1) for each in parts], dtype=np.float32)
            array = arrays.setdefault(number, np.empty((0, *rows.shape[1:]), rows.dtype))
            if array.dtype == np.int64 != rows.dtype:  # JSON writes 1.0 as 1.
                array = arrays[number] = array.astype(np.float32)
            # In place, since joining the blocks at the end would hold every value twice.
            array.resize((len(array) + len(rows), *array.shape[1:]), refcheck=False)
            array[-len(rows) :] = rows
    return list(arrays.values())


def _numbers(
    table: Table, block: Block, column: Column, mark: str | None, in_list: bool = False
) -> NDArray[Any]:
    cells = block.cells[column.index]
    if cells.null_count:
        raise table.no_value(block, pc.index(cells.is_null(), True).as_py(), column)
    if is_text(cells.type) and not column.holds_lists:
        return _from_text(table, block, column, mark)
    shape, first = [len(cells)], column.sample
    while is_list(first.type):
        lengths = np.array(pc.list_value_length(cells)) if is_list(cells.type) else np.array([-1])
        if (differs := lengths != len(first[0])).any():
            row = int(differs.argmax()) * shape[0] // len(cells)
            raise InputError(
                f"{table.place(block, row, column)} is not a list of {len(first[0])} values, as "
                "the first is. Pad the lists to one length."
            )
        shape.append(len(first[0]))
        cells, first = cells.flatten(), first.flatten()
    if not is_number(cells.type):
        raise InputError(
            f"In {table.path}, {column} holds {str(column.sample.type)[:60]}, not numbers. Remove "
            f"it, or read the file from a Dataset with {Option('data', 'FILE.py:NAME')}."
        )
    values = np.array(cells.cast(pa.float64(), safe=False)).reshape(shape)
    if not (usable := np.abs(values) <= _LARGEST).all():
        raise table.no_value(block, int(usable.reshape(len(values), -1).all(1).argmin()), column)
    are_indices = (in_list or column.holds_lists) and pa.types.is_integer(cells.type)
    return values.astype(np.int64 if are_indices else np.float32)


def _from_text(table: Table, block: Block, column: Column, mark: str | None) -> NDArray[np.float32]:
    cells = block.cells[column.index]
    plain = cells
    if mark == ",":  # A point now groups thousands, so it must not pass for a decimal mark.
        plain = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    with suppress(pa.ArrowInvalid):
        values: NDArray[Any] = plain.cast(pa.float64()).to_numpy()
        if np.abs(values).max() <= _LARGEST:
            return values.astype(np.float32)
    if mark is None:
        raise _NotPlain
    encoded = cells.dictionary_encode()
    numbers = []
    for cell in encoded.dictionary.to_pylist():
        number = number_in(cell, mark)
        if number is None or abs(number) > _LARGEST:
            row = pc.index(cells, cell).as_py()
            if is_missing(cell):
                raise table.no_value(block, row, column)
            problem = "too large for float32. Scale it." if number else _problem(cell, column)
            raise InputError(f"{table.place(block, row, column)} holds '{cell[:40]}', {problem}")
        numbers.append(number)
    return np.array(numbers, np.float32)[np.asarray(encoded.indices, np.intp)]


def _problem(cell: str, column: Column) -> str:
    if possible_marks(cell):
        return "whose decimal mark differs from the rest. Use one mark throughout."
    if column.holds_numbers or any(map(str.isdigit, cell)):
        return "which is not a plain number. Correct it, or remove the row."
    return "which is text. Remove the column, or use a model with a tokenizer."


def _decimal_mark(table: Table, columns: Sequence[Column]) -> str:
    """The file's decimal mark, by the first number that reads only one way, unlike 1,234."""
    unclear = None
    for block in table.blocks():
        for column in (each for each in columns if is_text(block.cells[each.index].type)):
            cells = block.cells[column.index]
            for cell in cells.filter(pc.match_substring_regex(cells, "[.,]")).unique().to_pylist():
                marks = possible_marks(cell)
                if marks == [","]:
                    table.notify(f"{table.path}: read commas as decimal marks.")
                if len(marks) == 1:
                    return marks[0]
                if marks and "," in cell and unclear is None:
                    place = table.place(block, pc.index(cells, cell).as_py(), column)
                    unclear = f"{place} holds '{cell}'"
    if unclear:
        raise InputError(
            f"{unclear}, where the comma may mark decimals or thousands. Save the numbers with a "
            "decimal point and no thousands separator."
        )
    return "."
