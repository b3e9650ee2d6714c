"""CSV and TSV files: decide which columns are inputs and which is the label."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantize_tool.inputs.datasets.arrays import rows_from_arrays
from quantize_tool.inputs.datasets.class_names import index_labels, unify_spellings
from quantize_tool.inputs.datasets.columns import Table, find_table
from quantize_tool.inputs.datasets.delimited import read_records
from quantize_tool.inputs.datasets.labels import with_labels
from quantize_tool.inputs.datasets.numbers import Column, looks_numeric, read_numbers
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.datasets.text import TextRows
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.support.batches import LABEL_KEYS
from quantize_tool.support.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_LABEL_NAMES = (*(key for key in LABEL_KEYS if key != "y"), "class", "sentiment")
_TEXT_NAMES = ("text", "sentence", "review", "content")
_TEXT_PAIRS = (
    *(("sentence1", "sentence2"), ("question1", "question2")),
    *(("premise", "hypothesis"), ("question", "sentence")),
)
#: pandas writes its index under an empty name.
_ROW_NUMBER_NAMES = ("", "id", "idx", "index", "unnamed: 0")


def read_table(path: Path, options: DataOptions, notify: Notify) -> LoadedData:
    is_text = options.tokenizer is not None
    asked = [name for name in (options.label_column, options.text_column) if name]
    known = {
        *_LABEL_NAMES,
        *_TEXT_NAMES,
        *(name.casefold() for name in asked if not name.isdigit()),
    }
    records = read_records(path, notify, may_be_prose=is_text)
    table = find_table(records, path, known - {"none"}, notify)
    return (_text_data if is_text else _numeric_data)(table, options, notify)


def _named_label(table: Table, options: DataOptions) -> Column | None:
    if options.label_column in (None, "none"):
        # Among x, y and z, y is a coordinate.
        return table.named(_LABEL_NAMES if table.named(("z",)) else (*_LABEL_NAMES, "y"))
    return table.chosen("--label-column", str(options.label_column))


def _is_unlabelled(table: Table, label: Column | None, options: DataOptions) -> bool:
    """A test set often has a label column with nothing in it."""
    left_blank = label is None and any(name in table.empty_names for name in (*_LABEL_NAMES, "y"))
    return left_blank or options.label_column == "none"


def _numeric_data(table: Table, options: DataOptions, notify: Notify) -> LoadedData:
    if options.text_column:
        raise InputError("--text-column needs a model with a tokenizer, such as hf:NAME.")
    label = _named_label(table, options)
    features = [column for column in table.columns if column is not label]
    wanted = math.prod(options.sample_shape) if options.sample_shape else None
    if row_numbers := [column for column in features if column.key in _ROW_NUMBER_NAMES]:
        notify(f"{table.path}: left out {elide(row_numbers)}, taken to number the rows.")
        features = [column for column in features if column not in row_numbers]
    if _is_unlabelled(table, label, options):
        label = None
    elif label is None and len(features) > 1 and len(features) != (wanted or options.features):
        label = _unnamed_label(features, table.path)
        features.remove(label)
        notify(f"{table.path}: took {label} as the label (--label-column chooses another).")
    if not features:
        raise InputError(f"{table.path} has no column besides the label. Check its delimiter.")
    numeric_label = [label] if label and _holds_numbers(label) else []
    numbers = read_numbers([*features, *numeric_label], notify)
    if wanted and len(features) != wanted and not options.integer_input:
        raise InputError(
            f"{table.path} has {len(features)} input column(s) ({elide(features)}), but the model "
            f"takes {wanted} values. Remove the extra columns, or set --label-column."
        )
    notify(f"{table.path}: the {len(features)} input(s), in order, are {elide(features)}.")
    arrays: dict[str, Any] = {"x": np.stack(numbers[: len(features)], axis=1)}
    if label:
        arrays["y"] = numbers[-1] if numeric_label else _class_names(label, notify)
    return rows_from_arrays(arrays, replace(options, input_names=("x",)), str(table.path), notify)


def _unnamed_label(columns: list[Column], path: Path) -> Column:
    """The only column of words, or else the last."""
    words = [
        column
        for column in columns
        if not _holds_numbers(column) and any(map(str.isalpha, column.cells[0]))
    ]
    label = words[0] if len(words) == 1 else columns[-1]
    distinct, rows = len(set(label.cells)), len(label.cells)
    if rows > 10 and (distinct == 1 or (label in words and distinct > rows / 2)):
        raise InputError(
            f"Cannot tell which column of {path} is the label: {label} does not look like one. "
            "Add --label-column NAME, NUMBER or none. Text needs a model with a tokenizer."
        )
    return label


def _holds_numbers(column: Column) -> bool:
    sample = [cell for cell in column.cells[:200] if cell]
    return sum(map(looks_numeric, sample)) > len(sample) / 2


def _class_names(column: Column, notify: Notify) -> list[str]:
    column.require_values(allow_words=True)
    return unify_spellings(column.cells, str(column.path), notify)


def _text_data(table: Table, options: DataOptions, notify: Notify) -> LoadedData:
    label = _named_label(table, options)
    texts = _text_columns(table, label, options)
    others = [column for column in table.columns if column is not label and column not in texts]
    candidates = [column for column in others if column.key not in _ROW_NUMBER_NAMES]
    if _is_unlabelled(table, label, options):
        label = None
    elif label is None and len(candidates) > 1:
        raise InputError(
            f"Cannot tell which column of {table.path} is the label: {elide(candidates, 6)}. Add "
            "--label-column NAME, NUMBER or none."
        )
    elif label is None and candidates:
        label = candidates[0]
    for column in texts:
        column.require_values(allow_words=True)
    if len(texts) == 2 and options.task == "embedding":
        pairs = zip(*(column.cells for column in texts), strict=True)
        rows = TextRows([[text for pair in pairs for text in pair]], options)
        notify(f"{table.path}: the sentences of {elide(texts)} are embedded one by one.")
        if label is None:
            return LoadedData(rows, task_hint="embedding")
        scores = torch.from_numpy(read_numbers([label], notify)[0])
        labels = torch.stack([torch.arange(len(scores)), scores], 1).repeat_interleave(2, 0)
        return LoadedData(with_labels(rows, labels), task_hint="embedding")
    rows = TextRows([column.cells for column in texts], options)
    notify(
        f"{table.path}: the text is {elide(texts)}, cut to at most {rows.max_length} tokens, and "
        + (f"the label is {label}." if label else "there is no label.")
    )
    if label is None:
        return LoadedData(rows)
    if _holds_numbers(label):
        return LoadedData(with_labels(rows, torch.from_numpy(read_numbers([label], notify)[0])))
    labels, names = index_labels(
        _class_names(label, notify), options.class_names, str(table.path), notify
    )
    return LoadedData(with_labels(rows, labels), names)


def _text_columns(table: Table, label: Column | None, options: DataOptions) -> list[Column]:
    if options.text_column:
        return [table.chosen("--text-column", options.text_column)]
    for pair in _TEXT_PAIRS:
        found = [column for name in pair if (column := table.named((name,)))]
        if len(found) == 2:
            return found
    words = [each for each in table.columns if each is not label and not _holds_numbers(each)]
    if not words:
        raise InputError(
            f"{table.path} has no column of text for the model's tokenizer. Add --text-column, or "
            "give token IDs in an .npz file."
        )
    sentences = [each for each in words if len(set(each.cells)) > len(each.cells) / 2]
    if len(words) == len(sentences) == 2 and not table.named(_TEXT_NAMES):
        return words
    return [table.named(_TEXT_NAMES) or max(words, key=lambda each: sum(map(len, each.cells)))]
