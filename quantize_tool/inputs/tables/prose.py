"""Plain text with one sample a line, and how to tell it from a table in a .txt file."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables.delimited import DELIMITERS, split_lines
from quantize_tool.inputs.tables.notation import looks_numeric
from quantize_tool.inputs.tables.table import Block, Table
from quantize_tool.inputs.tables.text_files import TextFile

_MAX_LABEL_WORDS = 3


def read_lines(file: TextFile, known_names: Collection[str], notify: Notify) -> Table:
    first = "".join(file.first_lines(1)).strip()
    name = first if first.casefold() in known_names else None
    if name:
        notify(f"{file.path}: its first line is the header ({name}).")

    def read() -> Iterator[Block]:
        line, header = 1, name
        for chunk in file.chunks():
            texts = chunk.split("\n")[:-1]
            block = Block([pa.array(texts, pa.string())], line + np.arange(len(texts)))
            if header:
                place = [text.strip() for text in texts].index(header)
                block, header = block.without(np.arange(len(texts)) == place), None
            yield block
            line += len(texts)

    return Table(file.path, [name], read, notify)


def delimiter_in_prose(lines: list[str], known_names: Collection[str]) -> str | None:
    """The delimiter, if a header or a column of labels shows a table. Sentences have commas too."""
    if sum("\t" in line.strip() for line in lines) >= 0.3 * max(len(lines), 1):
        return "\t"
    for delimiter in DELIMITERS[1:] if lines else ():
        rows = split_lines(lines, delimiter)
        width, count = Counter(map(len, rows)).most_common(1)[0]
        if width > 1 and count >= 0.9 * len(rows):
            rows = [row for row in rows if len(row) == width]
            has_header = any(cell.strip().casefold() in known_names for cell in rows[0])
            columns = list(zip(*rows, strict=True))
            has_numbers = any(sum(map(looks_numeric, each)) >= 0.9 * count for each in columns)
            # In a sentence a space follows the comma, so "Yes, it is" has no label.
            is_tight = sum(bool(re.search(rf"[{delimiter}]\S", line)) for line in lines) >= count
            if has_header or has_numbers or (is_tight and any(map(_are_class_names, columns))):
                return delimiter
    return None


def _are_class_names(cells: tuple[str, ...]) -> bool:
    are_names = all(
        len(cell.split()) <= _MAX_LABEL_WORDS and not cell.endswith((".", "!", "?"))
        for cell in cells
    )
    return are_names and len(set(cells)) <= max(len(cells) / 2, 2)
