"""Columns of lists that differ in length, such as token IDs as they come from a tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from quantize_tool.inputs.datasets.labels import PairedRows, with_labels
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.tables import roles
from quantize_tool.inputs.tables.numbers import read_lists, read_numbers
from quantize_tool.inputs.tables.table import Column, Table, is_list
from quantize_tool.support.batches import IGNORED_LABEL, PADDING_MASK, Batch, Rows
from quantize_tool.support.errors import InputError


def lengths_differ(table: Table, columns: Sequence[Column]) -> bool:
    lists = [column for column in columns if column.holds_lists]
    return any(
        pc.any(pc.not_equal(pc.list_value_length(cells), len(column.sample[0]))).as_py()
        for block in (table.blocks() if lists else ())
        for column in lists
        if is_list((cells := block.cells[column.index]).type)
    )


class _Cells:
    """A column's values, row by row."""

    def __init__(self, table: Table, column: Column) -> None:
        self._are_lists = column.holds_lists
        if self._are_lists:
            values, self.lengths = read_lists(table, column)
        else:
            values = read_numbers(table, [[column]])[0][:, 0]
            self.lengths = np.ones(len(values), np.int64)
        are_indices = (column.name or "").endswith(("_ids", "_mask")) and not (values % 1).any()
        values = values.astype(np.int64) if are_indices else values
        self._values, self._ends = torch.from_numpy(values), self.lengths.cumsum()

    def padded(self, rows: Sequence[int], fill: int) -> Tensor:
        cells = [self._values[self._ends[r] - self.lengths[r] : self._ends[r]] for r in rows]
        return pad_sequence(cells, True, fill) if self._are_lists else torch.cat(cells)


@dataclass
class _PaddedRows(Rows):
    inputs: Mapping[str, _Cells]
    #: Those of the first input, which the mask describes.
    lengths: Tensor
    options: DataOptions

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, indices: Sequence[int]) -> Batch:
        options, lengths = self.options, self.lengths[list(indices), None]
        batch = {
            name: cells.padded(indices, options.pad_token if name.endswith("input_ids") else 0)
            for name, cells in self.inputs.items()
        }
        if PADDING_MASK in options.input_names:
            batch.setdefault(PADDING_MASK, (torch.arange(int(lengths.max())) < lengths).long())
        if options.decoder_inputs:
            batch.setdefault("decoder_input_ids", options.decoder_inputs(batch["input_ids"]))
        return Batch((), batch)


def sequence_data(
    table: Table, arguments: Mapping[str, Column], labels: list[Column], options: DataOptions
) -> LoadedData:
    inputs = {name: _Cells(table, column) for name, column in arguments.items()}
    lengths = next(iter(inputs.values())).lengths
    if options.token_limit and lengths.max() > options.token_limit:
        raise InputError(
            f"Row {lengths.argmax() + 1} of {table.path} has {lengths.max()} tokens, but the model "
            f"takes {options.token_limit} at most. Tokenize with truncation."
        )
    rows: Rows = _PaddedRows(inputs, torch.from_numpy(lengths), options)
    class_names = None
    if roles.are_class_names(labels, options):
        indices, class_names = roles.read_class_names(table, labels[0], options)
        rows = with_labels(rows, indices)
    elif len(labels) == 1 and lengths_differ(table, labels):
        rows = PairedRows(rows, partial(_Cells(table, labels[0]).padded, fill=IGNORED_LABEL))
    elif labels:
        rows = with_labels(rows, torch.from_numpy(read_numbers(table, [labels])[0]).squeeze(1))
    if PADDING_MASK in options.input_names:
        table.notify(f"{table.path}: each batch is padded to its longest row, and masked.")
        return LoadedData(rows, class_names)
    table.notify(f"{table.path}: the model takes no {PADDING_MASK}, so a batch has one length.")
    alike: dict[tuple[int, ...], list[int]] = {}
    for row, sizes in enumerate(zip(*(cells.lengths for cells in inputs.values()), strict=True)):
        alike.setdefault(sizes, []).append(row)
    size = options.batch_size
    groups = [each[at : at + size] for each in alike.values() for at in range(0, len(each), size)]
    return LoadedData([rows.take(group) for group in sorted(groups)], class_names)
