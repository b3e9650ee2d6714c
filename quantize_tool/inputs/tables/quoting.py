"""Cut a delimited file between its rows, and refuse quoting that pyarrow would misread.

pyarrow takes a quote that is never closed to enclose all the rows after it, without a word.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.support.errors import InputError

#: Stands for any run of spaces and tabs, as `numpy.savetxt` writes.
SPACES = " "
_INSIDE_QUOTES = r'(?:[^"]++|"")*+'
_OPEN_TO_THE_END = re.compile(rf' *"{_INSIDE_QUOTES}')


@dataclass(frozen=True)
class Piece:
    """Whole rows of a file."""

    text: str
    first_line: int
    delimiter: str
    #: False where a quote is text like any other.
    is_quoted: bool
    is_last: bool

    def line_at(self, position: int) -> int:
        return self.first_line + self.text.count("\n", 0, position)

    def from_line(self, line: int) -> "Piece":
        if line <= self.first_line:
            return self
        return replace(
            self, text=self.text.split("\n", line - self.first_line)[-1], first_line=line
        )


class _BadQuote(Exception):
    def __init__(self, position: int) -> None:
        self.position = position


def pieces(file: TextFile, delimiter: str) -> Iterator[Piece]:
    chunks, line = file.chunks(), 1
    text = next(chunks, "")
    while text:
        following = next(chunks, "")
        piece = Piece(text, line, delimiter, False, not following)
        try:
            yield _settled(piece)
        except _BadQuote as bad:
            if following and _OPEN_TO_THE_END.fullmatch(text, bad.position):
                # Doubled, so that a quote that never closes is not scanned once for each chunk.
                text += following + "".join(islice(chunks, len(text) // len(following)))
                continue
            if delimiter != "\t":
                raise InputError(
                    f"Cannot read the quotes on line {piece.line_at(bad.position)} of {file.path}. "
                    "Put quotes around a whole cell, and double each quote inside it."
                ) from None
            yield piece
        line, text = piece.line_at(len(text)), following


def _settled(piece: Piece) -> Piece:
    if piece.delimiter == SPACES:
        text = "\n".join("\t".join(line.split()) for line in piece.text.split("\n"))
        return replace(piece, text=text, delimiter="\t")
    if '"' not in piece.text:
        return piece
    # In most tab-separated corpora a quote is just text, but spreadsheets quote as in CSV.
    lines = piece.text.split("\n") if piece.delimiter == "\t" else []
    is_regular = len({line.count("\t") for line in lines if line.strip()}) == 1

    def unpadded(found: re.Match[str]) -> str:
        if found[1] is None or (is_regular and "\n" in found[1]):
            raise _BadQuote(found.start())
        return found[1]

    ends = re.escape(piece.delimiter) + "\n"
    cell = rf'(?<![^{ends}]) *+(?:("{_INSIDE_QUOTES}") *+(?=[{ends}])|")'
    return replace(piece, text=re.sub(cell, unpadded, piece.text), is_quoted=True)
