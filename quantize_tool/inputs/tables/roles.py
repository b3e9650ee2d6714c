"""What people call the columns of a table, and a label column as labels."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from quantize_tool.inputs.datasets.class_names import index_labels, unify_spellings
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.tables.table import Column, Table
from quantize_tool.support.batches import LABEL_KEYS
from quantize_tool.support.options import Option

LABEL_NAMES = (*(key for key in LABEL_KEYS if key != "y"), "class", "sentiment")
TEXT_NAMES = ("text", "sentence", "review", "content")
TEXT_PAIRS = (
    *(("sentence1", "sentence2"), ("question1", "question2"), ("sentence_a", "sentence_b")),
    *(("text1", "text2"), ("premise", "hypothesis"), ("question", "sentence")),
)
#: Beside one of these, another column of text is the second of a pair.
QUERY_NAMES = ("query", "question", "anchor")
SCORE_NAMES = ("score", "similarity", "similarity_score", "relatedness_score")
RELEVANCE_NAMES = ("relevance", "relevant", "rel", "is_relevant", "is_selected", "grade")
#: A passage's place in an earlier search, where less is better.
RANK_NAMES = ("rank", "position")
WORD_NAMES = ("tokens", "words", "token", "word")
TAG_NAMES = ("ner_tags", "tags", "ner", "ner_tag", "tag", "labels")
CONTEXT_NAMES = ("context", "passage", "paragraph", "document")
ANSWER_NAMES = ("answers", "answer", "answer_text", "answers.text")
_NAMES_OF_TASKS: dict[str | None, tuple[str, ...]] = {
    "tagging": (*WORD_NAMES, *TAG_NAMES),
    "question-answering": (*CONTEXT_NAMES, *ANSWER_NAMES),
}
#: pandas writes its index under an empty name, and to Parquet under the last of these.
ROW_NUMBER_NAMES = ("", "id", "idx", "index", "unnamed: 0", "__index_level_0__")


def known_names(options: DataOptions) -> set[str]:
    """Lower-case words that mark a row as the header."""
    choices = filter(None, (options.label_column, options.text_column, options.target_column))
    asked = {name.strip().casefold() for choice in choices for name in (choice, *choice.split(","))}
    pairs = (name for pair in TEXT_PAIRS for name in pair)
    chosen = (name for name in asked if not name.isdigit())
    usual = (*LABEL_NAMES, *TEXT_NAMES, *pairs, "query", "passage", "body")
    return {*usual, *_NAMES_OF_TASKS.get(options.task, ()), *chosen} - {"none"}


def named_labels(table: Table, options: DataOptions) -> list[Column]:
    if options.label_column not in (None, "none"):
        return table.chosen(str(Option("label_column")), str(options.label_column))
    found = table.named(LABEL_NAMES if _y_is_a_coordinate(table, options) else (*LABEL_NAMES, "y"))
    return [found] if found else []


def _y_is_a_coordinate(table: Table, options: DataOptions) -> bool:
    if table.named(["z"]):
        return True
    y = table.named(["y"])
    if y is None or table.named(["x"]) is None or options.tokenizer is not None:
        return False
    columns = [column for column in table.columns if column.key not in ROW_NUMBER_NAMES]
    has_words = any(column.holds_words for column in columns if column is not y)
    return y in columns[1:-1] or has_words or (len(columns) == options.features and y.holds_numbers)


def is_unlabelled(table: Table, labels: Sequence[Column], options: DataOptions) -> bool:
    """Whether the user asks for no labels, or their column is empty, as in many a test set."""
    has_blank_label = any(column.key in (*LABEL_NAMES, "y") for column in table.empty_columns)
    return (has_blank_label and not labels) or options.label_column == "none"


def are_class_names(labels: Sequence[Column], options: DataOptions) -> bool:
    if len(labels) != 1:
        return False
    return labels[0].holds_words or (labels[0].holds_numbers and options.has_numerals_for_classes)


def read_class_names(
    table: Table, column: Column, options: DataOptions
) -> tuple[Tensor, list[str]]:
    """Each row's class index, and the names in index order."""
    (cells,) = table.texts([column])
    counted = pc.value_counts(cells)
    spellings = counted.field("values").take(
        np.argsort(-np.array(counted.field("counts")), kind="stable")
    )
    source = str(table.path)
    unified = unify_spellings(spellings.to_pylist(), source, table.notify)
    indices, names = index_labels(unified, options, source, table.notify)
    return indices[torch.tensor(pc.index_in(cells, spellings).to_numpy())], names
