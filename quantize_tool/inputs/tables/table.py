"""A table of any format: its columns, and its rows in blocks that can be read again and again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.inputs.tables.notation import looks_numeric
from quantize_tool.support.errors import InputError

_SAMPLE_CELLS = 200


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(kind: pa.DataType) -> bool:
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(check(kind) for check in checks)


def is_blank(cells: pa.Array) -> NDArray[np.bool_]:
    blank = pc.equal(cells, "").fill_null(True) if is_text(cells.type) else cells.is_null()
    return np.array(blank)


@dataclass(frozen=True)
class Block:
    #: One array for each column.
    cells: list[pa.Array]
    #: Each row's line in the file, counted from 1.
    lines: NDArray[np.int64]

    def without(self, dropped: NDArray[np.bool_]) -> "Block":
        if not dropped.any():
            return self
        kept = pa.array(~dropped)
        return Block([cells.filter(kept) for cells in self.cells], self.lines[~dropped])

    def rows_where(self, test: Callable[[int, pa.Array], NDArray[np.bool_]]) -> NDArray[np.bool_]:
        """The rows in which every cell passes. `test` takes a column's index and its cells."""
        found = np.ones(len(self.lines), bool)
        for index, cells in enumerate(self.cells):
            if found.any():
                found &= test(index, cells)
        return found


@dataclass(frozen=True, eq=False)
class Column:
    index: int
    #: None in a file without a header.
    name: str | None
    #: The first cells that are not blank.
    sample: pa.Array

    @property
    def key(self) -> str | None:
        return None if self.name is None else self.name.strip().casefold()

    @cached_property
    def holds_numbers(self) -> bool:
        if not is_text(self.sample.type):
            return is_number(self.sample.type)
        return sum(map(looks_numeric, self.sample.to_pylist())) > len(self.sample) / 2

    @property
    def holds_words(self) -> bool:
        return is_text(self.sample.type) and not self.holds_numbers

    @property
    def holds_lists(self) -> bool:
        return is_list(self.sample.type)

    @property
    def distinct(self) -> int:
        """How many different values the sample has."""
        return len(self.sample.unique())

    def characters(self) -> int:
        """How many the sample's texts have together."""
        return sum(map(len, self.sample.to_pylist()))

    def __str__(self) -> str:
        return f"column '{self.name}'" if self.name else f"column {self.index + 1}"


@dataclass(frozen=True)
class Row:
    """One row as Python values, for the readers that look at each cell."""

    table: "Table"
    block: Block
    number: int

    def __getitem__(self, column: Column) -> Any:
        return self.block.cells[column.index][self.number].as_py()

    @property
    def line(self) -> int:
        return int(self.block.lines[self.number])

    def filled(self, column: Column) -> Any:
        if (cell := self[column]) in (None, "", [], "[]"):
            raise self.table.no_value(self.block, self.number, column)
        return cell

    def place(self, column: Column) -> str:
        return self.table.place(self.block, self.number, column)


class Table:
    """Columns and rows. `read` starts anew at each call. `unit` is what messages call a row."""

    def __init__(
        self,
        path: Path,
        names: Sequence[str | None],
        read: Callable[[], Iterator[Block]],
        notify: Notify,
        unit: str = "Line",
    ) -> None:
        self.path, self.notify, self._read, self._unit = path, notify, read, unit
        samples = self._samples(len(names))
        if not samples:
            raise no_rows(path)
        every = [Column(i, name, samples.get(i, pa.nulls(0))) for i, name in enumerate(names)]
        self.columns = [column for column in every if column.index in samples]
        self.empty_columns = [column for column in every if column.index not in samples]
        if self.empty_columns:
            notify(f"{path}: left out the empty {elide(self.empty_columns)}.")

    def blocks(self) -> Iterator[Block]:
        """The rows in blocks, without blank rows and without spaces around text."""
        skipped = at_the_end = 0
        for block in self._read():
            cells = [pc.utf8_trim_whitespace(c) if is_text(c.type) else c for c in block.cells]
            trimmed = Block(cells, block.lines)
            blank = trimmed.rows_where(lambda _, cells: is_blank(cells))
            skipped += int(blank.sum())
            at_the_end = at_the_end + len(blank) if blank.all() else int(blank[::-1].argmin())
            if not blank.all():
                yield trimmed.without(blank)
        if skipped > at_the_end:
            self.notify(f"{self.path}: skipped {skipped - at_the_end} blank row(s).")

    def rows(self) -> Iterator[Row]:
        return (Row(self, block, row) for block in self.blocks() for row in range(len(block.lines)))

    def _samples(self, width: int) -> dict[int, pa.Array]:
        samples: dict[int, pa.Array] = {}
        for block in self.blocks():
            for index, cells in enumerate(block.cells):
                if index not in samples and len(filled := np.flatnonzero(~is_blank(cells))):
                    samples[index] = cells.take(filled[:_SAMPLE_CELLS])
            if len(samples) == width:
                break
        return samples

    def named(self, names: Sequence[str]) -> Column | None:
        """The column with the earliest of these lower-case names."""
        return next((each for name in names for each in self.columns if each.key == name), None)

    def refuse_empty(self, names: Sequence[str]) -> None:
        """For columns that the rows mean nothing without."""
        for column in self.empty_columns:
            if column.key in names:
                raise InputError(
                    f"In {self.path}, {column} is empty. Check that it is the right file."
                )

    def chosen(self, option: str, choice: str) -> list[Column]:
        """The columns that an option gives by name or number, with commas between."""
        columns = []
        for part in [choice] if self.named([choice.casefold()]) else choice.split(","):
            numbered = (each for each in self.columns if str(each.index + 1) == part.strip())
            column = self.named([part.strip().casefold()]) or next(numbered, None)
            if column is None:
                raise InputError(
                    f"{option} {part} matches nothing in {self.path}, which has "
                    f"{elide(self.columns, 8)}. Give a column's name, or its number counted from 1."
                )
            columns.append(column)
        return columns

    def place(self, block: Block, row: int, column: Column) -> str:
        return f"{self._unit} {block.lines[row]} of {self.path}, {column},"

    def no_value(self, block: Block, row: int, column: Column) -> InputError:
        cell = block.cells[column.index][row].as_py()
        found = f" ('{str(cell)[:40]}')" if cell else ""
        return InputError(
            f"{self.place(block, row, column)} has no usable value{found}. Fill or remove the row."
        )

    def texts(self, columns: Sequence[Column]) -> list[pa.ChunkedArray]:
        """Every cell of these columns. "None" and "NA" are text like any other."""
        if other := [each for each in columns if not (each.holds_words or each.holds_numbers)]:
            raise InputError(
                f"In {self.path}, {other[0]} holds {other[0].sample.type}, not text. Choose "
                "another column."
            )
        parts: list[list[pa.Array]] = [[] for _ in columns]
        for block in self.blocks():
            for column, found in zip(columns, parts, strict=True):
                if (blank := is_blank(block.cells[column.index])).any():
                    raise self.no_value(block, int(blank.argmax()), column)
                found.append(block.cells[column.index].cast(pa.string()))
        return [pa.chunked_array(found) for found in parts]


def no_rows(path: Path) -> InputError:
    return InputError(f"{path} holds no rows of data. Check that it is the right file.")
