"""Split a CSV or TSV file into records, whatever program wrote it."""

import codecs
import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from quantize_tool.inputs import limits
from quantize_tool.inputs.messages import Notify
from quantize_tool.support.errors import InputError

#: The comma is last because it also occurs inside the numbers and text of the others' files.
_DELIMITERS = "\t;|,"
_SAMPLE_LINES = 500
_SHARED_CELLS = 4096
#: UTF-32 comes first, as its little-endian mark begins with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    cells: list[str]


def read_records(path: Path, notify: Notify, *, may_be_prose: bool) -> list[Record]:
    """Records that are not blank. With `may_be_prose`, a line may be one undivided text."""
    limits.check_table(path)
    lines = io.StringIO(_decode(path, notify), newline=None).readlines()
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\n', lines[0])):  # Excel's hint.
        records = _split(["\n", *lines[1:]], stated[1], path)
    else:
        delimiter = _find_delimiter(lines, may_be_prose and path.suffix.lower() != ".csv")
        if delimiter is None and not may_be_prose:  # As numpy.savetxt writes by default.
            records = [Record(number, line.split()) for number, line in enumerate(lines, 1)]
        else:
            records = _split(lines, delimiter or "\t", path)
    filled = [record for record in records if any(record.cells)]
    if not filled:
        raise InputError(f"{path} holds no rows. Check that it is the right file.")
    if blank := sum(not any(each.cells) and each.line < filled[-1].line for each in records):
        notify(f"{path}: skipped {blank} blank row(s).")
    return filled


def _decode(path: Path, notify: Notify) -> str:
    content = path.read_bytes()
    encoding = next((name for marks, name in _MARKS if content.startswith(marks)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
        notify(f"{path} is not UTF-8, so it was read as Windows-1252.")
    if "\0" in text:
        raise InputError(f"{path} is not plain text. Save it as CSV in UTF-8.")
    # Joined files have byte-order marks inside, and DOS ends a file with Ctrl-Z.
    return text.replace("\ufeff", "").removesuffix("\x1a")


def _find_delimiter(lines: list[str], may_be_prose: bool) -> str | None:
    """The one that gives most lines the same number of cells."""
    sample = list(islice((line for line in lines if line.strip()), _SAMPLE_LINES))
    shares = {}
    for delimiter in _DELIMITERS:
        quote = None if delimiter == "\t" else '"'
        try:
            reader = csv.reader(sample, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
            widths = Counter(map(len, reader))
        except csv.Error:
            continue
        total = widths.total()
        del widths[1]
        share = max(widths.values(), default=0) / max(total, 1)
        # Many sentences hold a comma, but hardly ever do all hold the same number.
        if share >= (0.9 if may_be_prose and delimiter != "\t" else 0.3):
            shares[delimiter] = share
    best = max(shares.values(), default=0)
    return next((delimiter for delimiter in shares if shares[delimiter] >= 0.7 * best), None)


def _split(lines: list[str], delimiter: str, path: Path) -> list[Record]:
    if delimiter != "\t":
        return _split_quoted(lines, delimiter, path)
    # In most tab-separated corpora a quote is just text, but spreadsheets quote as in CSV.
    literal = [
        Record(number, [cell.strip() for cell in line.split("\t")])
        for number, line in enumerate(lines, 1)
    ]
    try:
        quoted = _split_quoted(lines, delimiter, path)
    except InputError:
        return literal
    is_regular = len({len(record.cells) for record in literal if any(record.cells)}) == 1
    return literal if is_regular and len(quoted) != len(literal) else quoted


def _split_quoted(lines: list[str], delimiter: str, path: Path) -> list[Record]:
    padding = re.compile(f'" +(?={re.escape(delimiter)}|$)')
    unpadded = (padding.sub('"', line) for line in lines)
    reader = csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True)
    records, line = [], 1
    # Pixels and labels repeat a few values, and a string for each cell would fill the memory.
    stripped = lru_cache(_SHARED_CELLS)(str.strip)
    try:
        for cells in reader:
            records.append(Record(line, list(map(stripped, cells))))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"Cannot read line {line} of {path} ({error}). Put quotes around a whole cell, and "
            "double each quote inside it."
        ) from error
    return records
