"""A table as the input of a tagger: a text or a list of words in each row, or one word."""

import re
from collections.abc import Iterator

from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.messages import elide
from quantize_tool.inputs.tables import conll, roles
from quantize_tool.inputs.tables.table import Column, Table
from quantize_tool.inputs.tables.tagged_rows import Sentence, tagged_rows
from quantize_tool.inputs.tables.tags import TagColumn, items, listed
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

#: Beside a column of single words, these say which sentence each is of.
_SENTENCE_NAME = re.compile(
    rf"{conll.SENTENCE}|(sentence|sent|doc|document)[-_ ]?(idx?|#|no|number)?"
)
_MOSTLY = 0.9


def tagging_data(table: Table, options: DataOptions) -> LoadedData:
    tags = _tag_column(table, options)
    words = _word_column(table, tags.column if tags else None, options)
    if TagColumn(table, words, options).known_share > _MOSTLY:
        raise InputError(f"In {table.path}, {words} holds tags, and no other holds their words.")
    used = [words, *([tags.column] if tags else [])]
    is_single = all(_holds_single_items(column) for column in used)
    if table.named([conll.SENTENCE]) or (is_single and (tags or words.key in ("word", "token"))):
        marks = [c for c in table.columns if _SENTENCE_NAME.fullmatch(c.key or "")]
        marks = [column for column in marks if column not in used]
        used += marks
        sentences = list(_from_single_words(table, words, tags, marks))
    else:
        sentences = list(_from_rows(table, words, tags))
    labels = f"and the tags are {tags.column}" if tags else "with no tags"
    table.notify(f"{table.path}: the text is {words}, {labels}.")
    if unused := [column for column in table.columns if column not in used]:
        table.notify(
            f"{table.path}: left out {elide(unused)}. {Option('label_column')} chooses the tags."
        )
    return tagged_rows(sentences, options, str(table.path), table.notify)


def _holds_single_items(column: Column) -> bool:
    cells = column.sample.to_pylist()
    return sum(listed(x) is None and len(items(x)) == 1 for x in cells) > _MOSTLY * len(cells)


def _tag_column(table: Table, options: DataOptions) -> TagColumn | None:
    """The column that holds the model's own tags, as a file may have parts of speech too."""
    if options.label_column == "none":
        return None
    if options.label_column:
        return TagColumn(table, _one(table, "label_column", options.label_column), options)
    columns = [column for column in table.columns if column.key != conll.SENTENCE]
    if len(columns) < 2:
        return None
    named = table.named(roles.TAG_NAMES)
    if not named and (label := table.named(roles.LABEL_NAMES)):
        named = label if table.named([conll.SENTENCE]) or listed(label.sample[0].as_py()) else None
    every = [TagColumn(table, column, options) for column in columns]
    best = max(reversed(every), key=lambda tags: (tags.known_share, tags.column is named))
    if best.known_share > 0.5 or best.column is named:
        return best
    if named is None and table.named([conll.SENTENCE]):
        named = columns[-1]
    return next((tags for tags in every if tags.column is named), None)


def _one(table: Table, option: str, choice: str) -> Column:
    chosen = table.chosen(str(Option(option)), choice)
    if len(chosen) > 1:
        raise InputError(f"For a tagger, {Option(option)} takes one column.")
    return chosen[0]


def _word_column(table: Table, tags: Column | None, options: DataOptions) -> Column:
    if options.text_column:
        return _one(table, "text_column", options.text_column)
    if (named := table.named((*roles.WORD_NAMES, *roles.TEXT_NAMES))) and named is not tags:
        return named
    others = [c for c in table.columns if c is not tags and (c.holds_words or c.holds_lists)]
    if not others:
        raise InputError(
            f"{table.path} has no column of text or of words. Add {Option('text_column')}."
        )
    if table.named([conll.SENTENCE]):
        return others[0]
    return max(others, key=lambda column: len(str(column.sample.to_pylist())))


def _from_rows(table: Table, words: Column, tags: TagColumn | None) -> Iterator[Sentence]:
    for row in table.rows():
        cell, place = row.filled(words), row.place(words)
        if tags is None:
            yield Sentence(place, listed(cell) or str(cell))
            continue
        given, marked = items(cell), items(row[tags.column])
        if len(given) != len(marked):
            raise InputError(
                f"{row.place(tags.column)} has {len(marked)} tag(s) for {len(given)} word(s). Give "
                "each word one tag."
            )
        yield Sentence(place, given, [tags.number(tag, row.place(tags.column)) for tag in marked])


def _from_single_words(
    table: Table, words: Column, tags: TagColumn | None, marks: list[Column]
) -> Iterator[Sentence]:
    """A sentence ends where one of `marks` changes; without such columns, at a blank row."""
    place, given, numbers, line = "", list[str](), list[int](), 0
    latest: dict[Column, object] = {}
    for row in table.rows():
        now = latest | {column: row[column] for column in marks if row[column] not in (None, "")}
        if given and (now != latest if marks else row.line > line + 1):
            yield Sentence(place, given, numbers if tags else None)
            given, numbers = [], []
        latest, line, place = now, row.line, place if given else row.place(words)
        given.append(str(row.filled(words)))
        if tags:
            numbers.append(tags.number(str(row.filled(tags.column)), row.place(tags.column)))
    yield Sentence(place, given, numbers if tags else None)
