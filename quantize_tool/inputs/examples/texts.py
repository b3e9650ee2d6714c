"""A table as texts and chats to continue, or as sentences with their translations."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.examples.chats import CHAT_NAMES, read_chat
from quantize_tool.inputs.examples.example import Example
from quantize_tool.inputs.messages import elide
from quantize_tool.inputs.tables.roles import ROW_NUMBER_NAMES, TEXT_NAMES
from quantize_tool.inputs.tables.table import Block, Column, Table
from quantize_tool.inputs.tables.tokenizing import cleaned, count_typography, note_typography
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_PROMPT_NAMES = ("prompt", "instruction")
_REPLY_NAMES = ("completion", "response", "output", "answer")
_SOURCE_NAMES = ("source", "src", *_PROMPT_NAMES, "input", "article", "document", *TEXT_NAMES)
_TARGET_NAMES = ("target", "tgt", "translation", "reference", "summary", "highlights")
_SHORTEST_SENTENCE = 8


def placed_cells(table: Table, column: Column) -> Iterator[tuple[Any, str]]:
    """Each row's value, and its place in words."""
    for block in table.blocks():
        for row, cell in enumerate(block.cells[column.index].to_pylist()):
            yield cell, table.place(block, row, column)


def texts_to_continue(table: Table, options: DataOptions) -> list[Example]:
    """Chats, texts, or prompts whose replies are their references."""
    chosen = _chosen(table, "text_column", options.text_column)
    chats = chosen[0] if chosen else table.named(CHAT_NAMES)
    if chats is not None and chats.holds_lists:
        table.notify(f"{table.path}: the chats are {chats}.")
        cells = placed_cells(table, chats)
        return [Example(read_chat(cell, place), None, place) for cell, place in cells]
    source = chosen[0] if chosen else table.named([*TEXT_NAMES, *_PROMPT_NAMES])
    source = source or max(_worded(table), key=Column.characters)
    replies = chosen[1:] or _chosen(table, "target_column", options.target_column)
    is_prompt = source.key in _PROMPT_NAMES
    reply = replies[0] if replies else table.named(_REPLY_NAMES) if is_prompt else None
    return _examples(table, source, reply, "the reply")


def texts_to_translate(table: Table, options: DataOptions) -> list[Example]:
    table = _with_languages_as_columns(table)
    sources = _chosen(table, "text_column", options.text_column)
    targets = sources[1:] or _chosen(table, "target_column", options.target_column)
    target = targets[0] if targets else table.named([*_TARGET_NAMES, *_REPLY_NAMES])
    others = [column for column in _worded(table) if column is not target]
    if not (sources or others):
        raise InputError(f"{table.path} has {target}, but no texts that it answers. Add those.")
    # Beside the sentences there may be a column of names or of remarks.
    others = [column for column in others if _holds_sentences(column)] or others
    source = sources[0] if sources else table.named(_SOURCE_NAMES) or others[0]
    if target is None and not sources and source.key not in TEXT_NAMES:
        candidates = [column for column in others if column is not source]
        if len(candidates) > 1 and not options.target_column:
            raise InputError(
                f"Cannot tell which column of {table.path} holds the references: "
                f"{elide(candidates, 6)}. Add {Option('target_column', 'NAME')} or none."
            )
        target = next(iter(candidates), None)
    is_unwanted = target is source or "none" in (options.target_column, options.label_column)
    return _examples(table, source, None if is_unwanted else target, "the reference")


def _examples(table: Table, source: Column, answer: Column | None, role: str) -> list[Example]:
    # In Alpaca's layout an `input` follows the instruction, in the rows that have one.
    details = table.named(["input"]) if source.key == "instruction" else None
    columns = [source] if answer is None else [source, answer]
    told = f", and {role} is {answer}" if answer else ""
    table.notify(f"{table.path}: the text is {source}{told}.")
    if unused := [
        column
        for column in table.columns
        if column.holds_words and column not in (*columns, details)
    ]:
        table.notify(
            f"{table.path}: left out {elide(unused)}. {Option('text_column')} and "
            f"{Option('target_column')} choose the columns."
        )
    texts = [list(map(cleaned, cells.to_pylist())) for cells in table.texts(columns)]
    for row, (more, _) in enumerate(placed_cells(table, details) if details else ()):
        texts[0][row] += f"\n\n{cleaned(str(more))}" if more else ""
    note_typography(sum(map(count_typography, texts)), str(table.path), table.notify)
    answers: Sequence[str | None] = texts[1] if answer else [None] * len(texts[0])
    places = (place for _, place in placed_cells(table, source))
    return list(map(Example, texts[0], answers, places))


def _chosen(table: Table, option: str, choice: str | None) -> list[Column]:
    columns = [] if choice in (None, "none") else table.chosen(str(Option(option)), str(choice))
    if len(columns) > 1 + (option == "text_column"):
        raise InputError(f"{Option(option, choice)} names too many columns. Give one.")
    return columns


def _worded(table: Table) -> list[Column]:
    columns = [c for c in table.columns if c.holds_words and c.key not in ROW_NUMBER_NAMES]
    if not columns:
        raise InputError(
            f"{table.path} has no column of text for the model's tokenizer. Add "
            f"{Option('text_column')}, or give token IDs in an .npz file."
        )
    return columns


def _holds_sentences(column: Column) -> bool:
    is_varied = column.distinct > len(column.sample) / 2
    return is_varied and column.characters() > _SHORTEST_SENTENCE * len(column.sample)


def _with_languages_as_columns(table: Table) -> Table:
    """Hugging Face's sets have one column, `translation`, with a field for each language."""
    column = table.named(["translation"])
    if column is None or not pa.types.is_struct(column.sample.type):
        return table
    names = [field.name for field in column.sample.type]

    def read() -> Iterator[Block]:
        for block in table.blocks():
            yield Block([block.cells[column.index].field(name) for name in names], block.lines)

    return Table(table.path, names, read, table.notify, "Row")
