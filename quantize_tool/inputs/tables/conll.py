"""CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables.table import Block, Table, no_rows
from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.support.errors import InputError

#: The column that is added, which numbers the sentences.
SENTENCE = "__sentence__"
SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_TAG = re.compile(r"O|[BIESLU]-[\w.-]+")
#: CoNLL-U's lines for a contraction or an empty node, beside those of the words.
_NO_WORD = re.compile(r"\d+[-.]\d+")
_CONLL_U_COLUMNS = 10
_USUAL_SHARE = 0.8


class _Dialect:
    def __init__(self, lines: list[str], tags: Collection[str]) -> None:
        lines = [line for line in lines if not line.startswith(("#", "-DOCSTART-"))]
        self._has_tabs = sum("\t" in line.strip() for line in lines) > len(lines) / 2
        self._tags = tags
        widths = Counter(len(self._split(line)) for line in lines)
        self.width = max(widths, key=lambda width: (widths[width], width), default=0)
        self.rows = list(map(self.cells, lines))

    def _split(self, line: str) -> list[str]:
        return line.rstrip().split("\t") if self._has_tabs else line.split()

    def cells(self, line: str) -> list[str]:
        cells = self._split(line)
        return [cell.strip() for cell in (cells if len(cells) == self.width else line.split())]

    def is_tag(self, cell: str) -> bool:
        return cell in self._tags or bool(_TAG.fullmatch(cell))

    def is_comment(self, line: str) -> bool:
        """The word # and a hashtag start a line too, but a tag follows them."""
        if not line.startswith("#"):
            return False
        cells = self.cells(line)
        has_tag = any(self.is_tag(cell) or cell.isdecimal() for cell in cells[1:])
        return len(cells) != self.width or (self.width > 1 and (not has_tag or " = " in line))


def is_conll(lines: list[str], tags: Collection[str]) -> bool:
    """Whether these first lines hold a word each, with a column of single tags."""
    dialect = _Dialect(lines, tags)
    rows = [row for row in dialect.rows if len(row) == dialect.width > 1]
    enough = max(_USUAL_SHARE * len(dialect.rows), 1)
    if sum(len(row) == 2 and " " not in row[0] and row[1].isdecimal() for row in rows) >= enough:
        return True
    return any(sum(map(dialect.is_tag, cells)) >= enough for cells in zip(*rows, strict=True))


def read_conll(
    file: TextFile,
    first_lines: list[str],
    tags: Collection[str],
    known_names: Collection[str],
    notify: Notify,
) -> Table:
    dialect = _Dialect(first_lines, tags)
    if not dialect.rows:
        raise no_rows(file.path)
    first = dialect.rows[0]
    has_header = sum(cell.casefold() in known_names for cell in first) > 1
    header = first if has_header and len(first) == dialect.width else None

    def read() -> Iterator[Block]:
        number, sentence = 0, 0
        for chunk in file.chunks():
            rows, lines = [], []
            for line in chunk.split("\n")[:-1]:
                number, cells = number + 1, dialect.cells(line)
                if not line.strip() or cells[0] == "-DOCSTART-" or cells == header:
                    sentence += 1
                elif dialect.is_comment(line):
                    notify(f"{file.path}: skipped the comments, which start with #.")
                elif len(cells) != dialect.width:
                    raise InputError(
                        f"Line {number} of {file.path} has {len(cells)} field(s) where the others "
                        f"have {dialect.width}, so its word and its tag do not line up. Give each "
                        "line one word with its tags."
                    )
                elif not (dialect.width == _CONLL_U_COLUMNS and _NO_WORD.fullmatch(cells[0])):
                    rows.append([*cells, str(sentence)])
                    lines.append(number)
            if rows:
                yield Block(list(map(pa.array, zip(*rows, strict=True))), np.array(lines))

    names: list[str | None] = [*header] if header else [None] * dialect.width
    return Table(file.path, [*names, SENTENCE], read, notify)
