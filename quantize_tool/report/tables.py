"""A plain table. Names from a model are shown as text, never read as markup or escape codes."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from quantize_tool.support.plain_text import escaped

_NUMERIC = {"Weights", "Zeros", "Bytes", "Float", "Quantized"}


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    built = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        is_numeric = column in _NUMERIC
        built.add_column(
            column, justify="right" if is_numeric else "left", overflow="fold", no_wrap=is_numeric
        )
    for row in rows:
        built.add_row(*map(line, row))
    return built


def line(text: str) -> Text:
    return Text(escaped(text))


def plain_text(view: RenderableType) -> str:
    stream = io.StringIO()
    Console(file=stream, width=160, color_system=None).print(view, crop=False)
    return stream.getvalue()
