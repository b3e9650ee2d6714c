"""What the columns of a table of files are: the inputs, and their labels, masks or targets."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from quantize_tool.inputs.datasets import pairs
from quantize_tool.inputs.datasets.class_names import index_labels, unify_spellings
from quantize_tool.inputs.datasets.file_tables import files_in, holds_files
from quantize_tool.inputs.datasets.sample_files import SampleFiles
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.messages import elide
from quantize_tool.inputs.tables import roles
from quantize_tool.inputs.tables.numbers import read_numbers
from quantize_tool.inputs.tables.table import Column, Table, is_text
from quantize_tool.inputs.tables.typed_formats import stored_names
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_MASK_WORDS = (*pairs.MASKS, "annotation", "label", "segmentation", "seg")
_ANSWER_WORDS = (*_MASK_WORDS, *pairs.TARGETS, *(after for _, after in pairs.BEFORE_AND_AFTER))
#: What Hugging Face datasets writes where a test set withholds its labels.
_WITHHELD = -1


def samples_in(tables: Sequence[Table], source: Path, options: DataOptions) -> SampleFiles:
    """The rows of these parts of one table."""
    table = tables[0]
    for other in tables[1:]:
        if list(map(str, other.columns)) != list(map(str, table.columns)):
            raise InputError(f"{other.path} has other columns than {table.path}. Pass one of them.")
    inputs, answers = _file_columns(table, options)
    labels = [] if answers else _label_columns(table, options)
    uses = [f"the inputs are in {inputs}"]
    uses += [f"the targets in {answers}"] if answers else []
    uses += [f"the labels in {elide(labels)}"] if labels else []
    if unused := [column for column in table.columns if column not in (inputs, answers, *labels)]:
        uses.append(f"left out {elide(unused)}")
    table.notify(f"{source}: {'; '.join(uses)}.")
    paths = [file for each in tables for file in files_in(each, inputs)]
    if answers is None:
        found = _labels(tables, labels, source, options) if labels else (None, None)
        return SampleFiles(source, paths, *found)
    targets = [file for each in tables for file in files_in(each, answers)]
    are_masks = pairs.are_masks(_is_called(answers, _MASK_WORDS), options)
    return SampleFiles(source, paths, answers=targets, are_masks=are_masks)


def _is_called(column: Column, words: Sequence[str]) -> bool:
    key = (column.key or "").replace(" ", "_")
    return any(f"_{word}_" in f"_{key}_" for word in words)


def _file_columns(table: Table, options: DataOptions) -> tuple[Column, Column | None]:
    """That of the inputs, and that of their masks or targets."""
    columns = list(filter(holds_files, table.columns))
    # Beside a file's content, its name is only a remark.
    embedded = [column for column in columns if not is_text(column.sample.type)]
    columns = embedded or columns
    if options.target_column:
        option = Option("target_column")
        answers, *more = table.chosen(str(option), options.target_column)
        if more or not holds_files(answers) or columns == [answers]:
            raise InputError(
                f"{Option('target_column', options.target_column)} must be one column of files in "
                f"{table.path}, beside that of the inputs. Its files are in {elide(columns)}. "
                f"{Option('label_column')} gives a column of classes or numbers."
            )
        return next(column for column in columns if column is not answers), answers
    named = [column for column in columns if _is_called(column, _ANSWER_WORDS)]
    inputs = next((column for column in columns if column not in named), columns[0])
    others = [column for column in named or columns if column is not inputs]
    if not others or options.label_column or options.task == "detection":
        chosen = options.label_column not in (None, "none") and roles.named_labels(table, options)
        return inputs, next((column for column in chosen or () if column in others), None)
    if len(others) > 1 or not (named or inputs.name is None):
        raise InputError(
            f"{table.path} has files in {elide(columns)}. Say which are the targets with "
            f"{Option('target_column')}, or add {Option('label_column', 'none')}."
        )
    return inputs, others[0]


def _label_columns(table: Table, options: DataOptions) -> list[Column]:
    labels = roles.named_labels(table, options)
    if options.task == "detection" or roles.is_unlabelled(table, labels, options):
        return []
    rest = [c for c in table.columns if not holds_files(c) and c.key not in roles.ROW_NUMBER_NAMES]
    declared = [column for column in rest if stored_names(table, column)]
    alone = [column for column in rest if column.holds_words or column.holds_numbers]
    found = [column for column in labels if not holds_files(column)] or declared or alone
    if labels or len(found) < 2:
        return found
    table.notify(f"{table.path}: no column is called label. {Option('label_column')} names one.")
    return []


def _labels(
    tables: Sequence[Table], columns: list[Column], source: Path, options: DataOptions
) -> tuple[Tensor | None, list[str] | None]:
    notify, stored = tables[0].notify, stored_names(tables[0], columns[0])
    if roles.are_class_names(columns, options) and not stored:
        cells = [cell for table in tables for cell in table.texts(columns)[0].to_pylist()]
        cells = unify_spellings(cells, str(source), notify)
        return index_labels(cells, options, str(source), notify)
    values = torch.cat([torch.from_numpy(read_numbers(table, [columns])[0]) for table in tables])
    if len(columns) > 1 or columns[0].holds_lists:
        return values, None
    values = values[:, 0]
    if not stored:
        return values if (values % 1).any() else values.long(), None
    if (values == _WITHHELD).all():
        notify(f"{source}: every label is {_WITHHELD}, so the rows have none.")
        return None, None
    for row in torch.where((values < 0) | (values >= len(stored)))[0][:1].tolist():
        raise InputError(
            f"Row {row + 1} of {source}, {columns[0]}, has the class {values[row]:g}, but the "
            f"file names the classes 0 to {len(stored) - 1}. Correct or remove the row."
        )
    cells = [stored[number] for number in values.long().tolist()]
    return index_labels(cells, options, str(source), notify, stored)
