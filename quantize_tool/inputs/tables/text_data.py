"""A table as the input of a model with a tokenizer: single texts or pairs, and their labels."""

import re
from dataclasses import replace
from statistics import median

import pyarrow.compute as pc
import torch
from torch import Tensor

from quantize_tool.inputs.datasets.class_names import unify_spellings
from quantize_tool.inputs.datasets.labels import with_labels
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.messages import elide
from quantize_tool.inputs.tables import roles
from quantize_tool.inputs.tables.numbers import read_numbers
from quantize_tool.inputs.tables.query_rows import RANKING, as_queries, may_rank
from quantize_tool.inputs.tables.table import Column, Table
from quantize_tool.inputs.tables.text_rows import Texts, tokenized
from quantize_tool.inputs.tables.tokenizing import TYPOGRAPHY, note_typography
from quantize_tool.support.batches import Rows
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_ID_NAME = re.compile(r"(q|p|u|query|question|passage|doc|document|corpus|pair|user|row)[-_ ]?id")
#: Never a relevance, although label_id may well be a classifier's label.
_ANY_ID_NAME = re.compile(r"(?i:[-_. ](id|idx|index)|docno)$|[a-z]I[dD]$")
_MOST_WORDS_OF_A_CLASS, _MOST_CLASSES = 5, 10_000


def text_data(table: Table, options: DataOptions) -> LoadedData:
    named = roles.named_labels(table, options)
    classes = [each for each in table.columns if _holds_classes(table, each, named, options)]
    if not options.label_column:  # A translation's `target` is text.
        named = [each for each in named if each in classes or not each.holds_words]
    columns = _text_columns(table, named, classes, options)
    labels = _label_columns(table, columns, named, classes, options)
    texts = table.texts(columns)
    typeset = sum(pc.sum(pc.match_substring_regex(each, TYPOGRAPHY)).as_py() for each in texts)
    note_typography(typeset, str(table.path), table.notify)
    are_apart = len(texts) == 2 and options.task == "embedding"
    pairing = ", embedded one by one" if are_apart else ", read as a pair" * (len(texts) == 2)
    table.notify(
        f"{table.path}: the text is {elide(columns)}{pairing}, "
        + (f"and the label is {elide(labels)}." if labels else "with no label.")
    )
    if unused := [c for c in table.columns if c.holds_words and c not in (*columns, *labels)]:
        table.notify(
            f"{table.path}: left out {elide(unused)}. {Option('text_column')} takes two columns "
            f"as a pair, and {Option('label_column')} takes one as the label."
        )
    inputs = [Texts(*texts)] if are_apart else list(map(Texts, texts))
    loaded = tokenized(inputs, options, str(table.path), table.notify)
    loaded, rows = replace(loaded, task_hint="embedding" if are_apart else None), loaded.data
    assert isinstance(rows, Rows)
    if roles.are_class_names(labels, options) and not are_apart and options.task != RANKING:
        indices, names = roles.read_class_names(table, labels[0], options)
        return replace(loaded, data=with_labels(rows, indices), class_names=names)
    values = _label_values(table, labels) if labels else None
    if may_rank(columns, options):
        label = None if values is None else (labels[0], values)
        if ranked := as_queries(loaded, table, columns[0], inputs, label, options):
            return ranked
    if values is None:
        return loaded
    return replace(loaded, data=with_labels(rows, _pair_labels(values) if are_apart else values))


def _label_values(table: Table, labels: list[Column]) -> Tensor:
    values = torch.from_numpy(read_numbers(table, [labels])[0])
    return values if len(labels) > 1 or labels[0].holds_lists else values[:, 0]


def _holds_classes(table: Table, column: Column, named: list[Column], options: DataOptions) -> bool:
    """Whether a column's words can be the model's classes. A query repeats too, and is none."""
    if not column.holds_words or column.key in roles.QUERY_NAMES:
        return False
    cells = [cell.casefold() for cell in column.sample.to_pylist()]
    words = median(len(cell.split()) for cell in cells)
    if set(cells) & {name.casefold() for name in options.class_names or ()}:
        return words <= _MOST_WORDS_OF_A_CLASS or column.distinct <= len(options.class_names or ())
    if column in named:
        return words <= 2 or not _holds_sentences(column)
    if words > _MOST_WORDS_OF_A_CLASS:
        return False
    # Not the sample alone: a table is often sorted.
    found: set[str] = set()
    rows = 0
    for block in table.blocks():
        spellings = [*found, *filter(None, block.cells[column.index].unique().to_pylist())]
        found = set(unify_spellings(spellings, "", lambda _: None))
        rows += len(block.lines)
        if len(found) > max(options.outputs or _MOST_CLASSES, 2):
            return False
    return len(found) > 1 and (len(found) <= rows / 2 or (rows <= 20 and words == 1))


def _pair_labels(scores: Tensor) -> Tensor:
    """Each sentence's (pair number, score), so that any batches can be scored."""
    if scores.dim() > 1:
        raise InputError(f"A pair of sentences takes one score. Give one {Option('label_column')}.")
    return torch.stack([torch.arange(len(scores)), scores], 1).repeat_interleave(2, 0)


def _text_columns(
    table: Table, labels: list[Column], classes: list[Column], options: DataOptions
) -> list[Column]:
    if options.text_column:
        chosen = table.chosen(str(Option("text_column")), options.text_column)
        if len(chosen) > 2:
            raise InputError(f"{Option('text_column')} takes one column, or two for a pair.")
        return chosen
    for pair in roles.TEXT_PAIRS:
        found = [column for name in pair if (column := table.named([name]))]
        if len(found) == 2:
            return found
    words = [column for column in table.columns if column not in labels and column.holds_words]
    texts = [column for column in words if column not in classes and not _is_id(column)]
    named, query = table.named(roles.TEXT_NAMES), table.named(roles.QUERY_NAMES)
    passages = [column for column in texts if column is not query and _holds_phrases(column)]
    is_scored = options.outputs == 1 or options.task == RANKING
    if query and is_scored and not passages and (passage := table.named(roles.CONTEXT_NAMES)):
        return [query, passage]  # Titles or product names may be single words.
    if query in texts and passages and options.task != "language-model":
        return [query, named if named in passages else max(passages, key=Column.characters)]
    if named:
        return [named]
    if is_scored:
        table.refuse_empty(("query", "passage"))
    if not words:
        raise InputError(
            f"{table.path} has no column of text for the model's tokenizer. Add "
            f"{Option('text_column')}, or give token IDs in an .npz file."
        )
    sentences = list(filter(_holds_sentences, words))
    is_bare = words[0].name is None and options.label_column is None
    # A reranker gives one score, and its first text repeats.
    compares = is_scored or "entailment" in str(options.class_names).casefold()
    if len(passages) == 2 and (compares or is_bare) and options.task != "language-model":
        return passages
    if len(sentences) == 2 and (options.task == "embedding" or is_bare):
        return sentences
    return [max(texts or words, key=Column.characters)]


def _is_id(column: Column) -> bool:
    return column.key in roles.ROW_NUMBER_NAMES or bool(_ID_NAME.fullmatch(column.key or ""))


def _holds_sentences(column: Column) -> bool:
    """Whether it holds sentences rather than class names or IDs."""
    return _holds_phrases(column) and column.distinct > len(column.sample) / 2


def _holds_phrases(column: Column) -> bool:
    """Whether most cells have several words. Chinese and Japanese have no spaces between them."""
    cells = column.sample.to_pylist()
    phrases = sum(" " in cell or (len(cell) > 5 and not cell.isascii()) for cell in cells)
    return phrases > len(cells) / 2


def _label_columns(
    table: Table,
    texts: list[Column],
    named: list[Column],
    classes: list[Column],
    options: DataOptions,
) -> list[Column]:
    if roles.is_unlabelled(table, named, options):
        return []
    if options.label_column:
        return named
    is_pair, is_embedding = len(texts) == 2, options.task == "embedding"
    if options.task == "language-model" or (is_embedding and not is_pair):
        return []
    others = [c for c in table.columns if c not in texts and not _is_id(c)]
    if may_rank(texts, options):
        others = [column for column in others if column.key not in roles.RANK_NAMES]
        others = [column for column in others if not _ANY_ID_NAME.search(column.name or "")]
        named = named or [column for column in others if column.key in roles.RELEVANCE_NAMES]
    scores = [column for column in others if is_pair and column.key in roles.SCORE_NAMES]
    candidates = (scores or named if is_embedding else named or scores) or others
    candidates = [
        column
        for column in candidates
        if column.holds_numbers or (not is_embedding and (column in classes or column in named))
    ]
    if len(candidates) > 1:
        raise InputError(
            f"Cannot tell which column of {table.path} is the label: {elide(candidates, 6)}. Add "
            f"{Option('label_column', 'NAME')}, NUMBER or none."
        )
    return candidates
