"""A table as the input of a model with a tokenizer: single texts or pairs, and their labels."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from quantize_tool.inputs.datasets.labels import with_labels
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.messages import elide
from quantize_tool.inputs.tables import roles
from quantize_tool.inputs.tables.numbers import read_numbers
from quantize_tool.inputs.tables.table import Column, Table
from quantize_tool.inputs.tables.text_rows import TextRows, Texts
from quantize_tool.support.errors import InputError


def text_data(table: Table, options: DataOptions) -> LoadedData:
    named = roles.named_labels(table, options)
    columns = _text_columns(table, named, options)
    labels = _label_columns(table, columns, named, options)
    texts = table.texts(columns)
    _note_typography(table, texts)
    are_apart = len(texts) == 2 and options.task == "embedding"
    rows = TextRows([Texts(*texts)] if are_apart else list(map(Texts, texts)), options)
    pairing = ", embedded one by one" if are_apart else ", read as a pair" * (len(texts) == 2)
    table.notify(
        f"{table.path}: the text is {elide(columns)}{pairing}, cut to at most {rows.max_length} "
        + (f"tokens, and the label is {elide(labels)}." if labels else "tokens, with no label.")
    )
    loaded = LoadedData(rows, task_hint="embedding" if are_apart else None)
    if not labels:
        return loaded
    if roles.are_class_names(labels) and not are_apart:
        indices, names = roles.read_class_names(table, labels[0], options)
        return LoadedData(with_labels(rows, indices), names)
    values = torch.from_numpy(read_numbers(table, [labels])[0])
    values = values if len(labels) > 1 or labels[0].holds_lists else values[:, 0]
    return replace(loaded, data=with_labels(rows, _pair_labels(values) if are_apart else values))


def _note_typography(table: Table, texts: list[pa.ChunkedArray]) -> None:
    """They are not replaced, since the deployed model will meet them too."""
    matches = (
        pc.match_substring_regex(each, "[\u2018\u2019\u201c\u201d\u2013\u2014]") for each in texts
    )
    if count := sum(pc.sum(each).as_py() for each in matches):
        table.notify(
            f"{table.path}: {count} text(s) have curly quotes or long dashes, which the tokenizer "
            "gets as they are and may not read as the plain ones."
        )


def _pair_labels(scores: Tensor) -> Tensor:
    """Both sentences carry their pair's number and score, so any batches can be scored."""
    if scores.dim() > 1:
        raise InputError("A pair of sentences takes one score. Give one --label-column.")
    return torch.stack([torch.arange(len(scores)), scores], 1).repeat_interleave(2, 0)


def _text_columns(table: Table, labels: list[Column], options: DataOptions) -> list[Column]:
    if options.text_column:
        chosen = table.chosen("--text-column", options.text_column)
        if len(chosen) > 2:
            raise InputError("--text-column takes one column, or two for a pair.")
        return chosen
    for pair in roles.TEXT_PAIRS:
        found = [column for name in pair if (column := table.named([name]))]
        if len(found) == 2:
            return found
    if named := table.named(roles.TEXT_NAMES):
        return [named]
    words = [column for column in table.columns if column not in labels and column.holds_words]
    if not words:
        raise InputError(
            f"{table.path} has no column of text for the model's tokenizer. Add --text-column, or "
            "give token IDs in an .npz file."
        )
    sentences = list(filter(_holds_sentences, words))
    is_bare = words[0].name is None and options.label_column is None
    if len(sentences) == 2 and (options.task == "embedding" or is_bare):
        return sentences
    return [max(words, key=lambda column: sum(map(len, column.sample.to_pylist())))]


def _holds_sentences(column: Column) -> bool:
    """Rather than class names or IDs. Chinese and Japanese have no spaces."""
    cells = column.sample.to_pylist()
    phrases = sum(" " in cell or (len(cell) > 5 and not cell.isascii()) for cell in cells)
    return phrases > len(cells) / 2 and column.distinct > len(cells) / 2


def _label_columns(
    table: Table, texts: list[Column], named: list[Column], options: DataOptions
) -> list[Column]:
    if roles.is_unlabelled(table, named, options):
        return []
    if options.label_column:
        return named
    is_pair, is_embedding = len(texts) == 2, options.task == "embedding"
    if options.task == "language-model" or (is_embedding and not is_pair):
        return []
    others = [c for c in table.columns if c not in texts and c.key not in roles.ROW_NUMBER_NAMES]
    scores = [column for column in others if is_pair and column.key in roles.SCORE_NAMES]
    candidates = (scores or named if is_embedding else named or scores) or others
    candidates = [
        column
        for column in candidates
        if column.holds_numbers or (not is_embedding and (column.holds_words or column in named))
    ]
    if len(candidates) > 1:
        raise InputError(
            f"Cannot tell which column of {table.path} is the label: {elide(candidates, 6)}. Add "
            "--label-column NAME, NUMBER or none."
        )
    return candidates
