"""Pairs of a query and a passage, as the rows of a reranker."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.tables.table import Column, Table
from quantize_tool.inputs.tables.text_rows import Texts
from quantize_tool.support.batches import Batch, Rows
from quantize_tool.support.errors import InputError
from quantize_tool.support.groups import Origin

RANKING = "ranking"


@dataclass
class _QueryRows(Rows):
    """The rows of each query together, wherever the file has them."""

    pairs: Rows
    queries: Texts
    passages: Texts
    relevance: Tensor | None
    #: The file's row for each of these.
    order: list[int]
    groups: Sequence[int] | None = None

    def __len__(self) -> int:
        return len(self.order)

    def take(self, indices: Sequence[int]) -> Batch:
        assert self.groups is not None
        rows = [self.order[index] for index in indices]
        origins = [
            Origin(self.groups[index], self.passages[row], self.queries[row])
            for index, row in zip(indices, rows, strict=True)
        ]
        labels = None if self.relevance is None else self.relevance[rows]
        return replace(self.pairs.take(rows), labels=labels, origins=origins)


def may_rank(columns: Sequence[Column], options: DataOptions) -> bool:
    """Whether the task is ranking, or the model gives a pair one score and so may be a reranker."""
    if options.task == RANKING and len(columns) != 2:
        raise InputError(
            "Ranking needs a query and a passage in each row. Call two columns query and passage."
        )
    gives_a_score = options.outputs == 1 and options.task in (None, "regression")
    return options.task == RANKING or (gives_a_score and len(columns) == 2)


def as_queries(
    loaded: LoadedData,
    table: Table,
    query: Column,
    texts: Sequence[Texts],
    label: tuple[Column, Tensor] | None,
    options: DataOptions,
) -> LoadedData | None:
    """The pairs for ranking, or None if the table does not look like that and nobody said so."""
    numbers: dict[str, int] = {}
    groups = [numbers.setdefault(texts[0][row], len(numbers)) for row in range(len(texts[0]))]
    sizes = Counter(groups)
    alone = [row for row, group in enumerate(groups) if sizes[group] == 1]
    is_chosen, is_named = options.task == RANKING, query.key == "query"
    repeats = len(alone) < len(groups) if is_named else len(alone) <= len(groups) / 2
    if alone and (is_chosen or is_named or repeats):
        # By its place and not its text, since notes go into the report.
        first = next(islice(table.rows(), alone[0], None))
        table.notify(
            f"{table.path}: {len(alone):,} of {len(numbers):,} queries have one passage and cannot "
            f"be ranked. {first.place(query)} has the first."
        )
    relevance = label and label[1]
    if not (is_chosen or repeats) or (label and not _is_relevance(table, *label, is_chosen)):
        return None
    if relevance is not None:
        answered = set(torch.tensor(groups)[relevance > 0].tolist())
        if count := sum(size > 1 and group not in answered for group, size in sizes.items()):
            table.notify(
                f"{table.path}: {count:,} of {len(numbers):,} queries have no relevant passage, "
                "and count only against the float model."
            )
    order = sorted(range(len(groups)), key=groups.__getitem__)

    def grouped(pairs: object) -> Rows:
        assert isinstance(pairs, Rows)
        return _QueryRows(pairs, texts[0], texts[1], relevance, order, sorted(groups))

    return LoadedData(grouped(loaded.data), whole=grouped(loaded.whole), task_hint=RANKING)


def _is_relevance(table: Table, column: Column, values: Tensor, must_be: bool) -> bool:
    """Negative labels are rather another model's scores, for a regression."""
    wrong = (values < 0).reshape(len(values), -1).any(1) | (values.ndim > 1)
    if wrong.any() and must_be:
        row = next(row for row, is_wrong in zip(table.rows(), wrong, strict=True) if is_wrong)
        raise InputError(
            f"{row.place(column)} holds {row[column]}, but a relevance is one number, 0 or more. "
            "Give 0 to a passage that is not relevant."
        )
    return not wrong.any()
