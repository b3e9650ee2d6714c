"""A table as the input of a model that answers a question with a span of its context."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.messages import elide
from quantize_tool.inputs.tables import roles
from quantize_tool.inputs.tables.table import Column, Row, Table
from quantize_tool.inputs.tables.tags import listed
from quantize_tool.inputs.tables.tokenizing import cleaned
from quantize_tool.inputs.tables.windows import Numbers, TokenizedText, Windowing, in_windows
from quantize_tool.support.errors import InputError
from quantize_tool.support.groups import Origin
from quantize_tool.support.options import Option

_FITTED_TOKENS, _MOST_OVERLAP = 256, 128
#: How pandas writes an array inside a dict to CSV.
_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=\w+)?\)", re.DOTALL)
_SPELLED_OUT = re.compile(r"""\[\]|\[?\{\s*['"](?:text|answer_start)['"].*|\[['"].*\]""", re.DOTALL)

#: An answer's text, and about where it starts if the file says so.
_Answer = tuple[str, int | None]


def question_columns(table: Table, options: DataOptions) -> list[Column]:
    """The question and the context; or none, if the table has no such pair."""
    if options.text_column:
        chosen = table.chosen(str(Option("text_column")), options.text_column)
        return chosen if len(chosen) == 2 else []
    question, context = table.named(roles.QUERY_NAMES), table.named(roles.CONTEXT_NAMES)
    table.refuse_empty(("question", "context"))
    texts = [c for c in table.columns if c.holds_words and c.key not in roles.ANSWER_NAMES]
    texts = sorted(texts, key=lambda column: -len("".join(column.sample.to_pylist())))
    context = context or next((column for column in texts if column is not question), None)
    others = [column for column in texts if column is not context]
    asking = (c for c in others if "?" in "".join(c.sample.to_pylist()))
    question = question or next(asking, others[0] if len(others) == 1 else None)
    return [question, context] if question and context else []


def question_data(table: Table, columns: list[Column], options: DataOptions) -> LoadedData:
    question, context = columns
    label = _answer_column(table, columns, options)
    starts = table.named(["answer_start", "answers.answer_start"])
    rows = list(table.rows())
    answers = [
        _answers(row[label], row[starts] if starts else None) if label else [] for row in rows
    ]
    labels = f"and the answers are {label}" if any(answers) else "with no answers"
    table.notify(f"{table.path}: the question is {question}, the context is {context}, {labels}.")
    if unused := [c for c in table.columns if c.holds_words and c not in (*columns, label)]:
        table.notify(
            f"{table.path}: left out {elide(unused)}. {Option('label_column')} chooses the answers."
        )
    lacking = [row for row, found in zip(rows, answers, strict=True) if not found]
    if may_lack := 0 < len(lacking) < len(rows):
        assert label is not None
        table.notify(
            f"{lacking[0].place(label)} has no answer. For {len(lacking):,} such question(s), "
            "giving none counts as right."
        )
    texts = []
    for number, (row, found) in enumerate(zip(rows, answers, strict=True)):
        asked, read = (cleaned(str(row.filled(column))) for column in columns)
        origin = Origin(number, read, asked, None, tuple(x for x, _ in found), may_lack)
        text = TokenizedText.of(origin, row.place(context), options)
        is_labelled = label is not None and len(lacking) < len(rows)
        texts.append(_marked(text, found, row, label) if label and is_labelled else text)
    windowing = Windowing(_windows, _ends, _FITTED_TOKENS, ("context(s)", "overlapping windows"))
    return in_windows(texts, windowing, options, str(table.path), table.notify)


def _answer_column(table: Table, texts: list[Column], options: DataOptions) -> Column | None:
    if options.label_column == "none":
        return None
    if options.label_column:
        return table.chosen(str(Option("label_column")), options.label_column)[0]
    others = [column for column in table.columns if column not in texts]
    is_bare = len(others) == 1 and others[0].name is None and others[0].holds_words
    return others[0] if is_bare else table.named(roles.ANSWER_NAMES)


def _answers(cell: Any, start: Any = None) -> list[_Answer]:
    """From a text, a list, SQuAD's objects, or the lists that Hugging Face datasets has."""
    if isinstance(cell, str) and _SPELLED_OUT.fullmatch(cell):
        with suppress(SyntaxError, ValueError):
            # An array has no commas, so Python would join its texts into one.
            cell = listed(cell) or ast.literal_eval(_ARRAY.sub(r"\1", cell))
    if isinstance(cell, dict) and "text" in cell:
        return _answers(cell["text"], cell.get("answer_start"))
    if isinstance(cell, list):
        stated = listed(start) or []
        starts = stated if len(stated) == len(cell) else [""] * len(cell)
        return [x for pair in zip(cell, starts, strict=True) for x in _answers(*pair)]
    text = "" if cell is None else cleaned(str(cell)).strip()
    return [(text, int(start) if str(start).isdecimal() else None)] if text else []


def _marked(text: TokenizedText, answers: list[_Answer], row: Row, label: Column) -> TokenizedText:
    """The text, with 1 at the tokens of its first answer. All must be in the context."""
    places = [_find(text.origin, answer, row.place(label)) for answer in answers]
    start, end = places[0] if places else (0, 0)
    marks = (text.spans[:, 0] < end) & (text.spans[:, 1] > start)
    return replace(text, marks=marks.astype(np.int32))


def _find(origin: Origin, answer: _Answer, place: str) -> tuple[int, int]:
    """The answer's characters. A stated start only chooses among them, as editing moves it."""
    (text, stated), context = answer, origin.text
    found = list(re.finditer(r"\s+".join(map(re.escape, text.split())), context, re.IGNORECASE))
    if not found:
        raise InputError(
            f"{place} has the answer '{text[:60]}', which is not in the context of "
            f"'{origin.question[:60]}'. Copy it from there, or remove the row."
        )

    def misfit(match: re.Match[str]) -> tuple[int, bool, bool]:
        beside = context[match.start() - 1 : match.start()] + context[match.end() : match.end() + 1]
        distance = 0 if stated is None else abs(match.start() - stated)
        return distance, any(map(str.isalnum, beside)), match[0] != text

    return min(found, key=misfit).span()


def _windows(text: TokenizedText, room: int) -> Iterator[range]:
    overlap = min(_MOST_OVERLAP, room // 3)
    for start in range(0, max(len(text.body) - overlap, 1), room - overlap):
        yield text.body[start : start + room]


def _ends(marks: Numbers, tokens: NDArray[np.intp]) -> NDArray[np.intp]:
    """The answer's first and last token in a row; the row's first, if it lacks some of them."""
    found = np.flatnonzero(marks[tokens])
    return found[[0, -1]] if 0 < len(found) == marks.sum() else np.zeros(2, np.intp)
