"""Print a command's result."""

import json
import sys
from typing import Any

from rich.console import Console, RenderableType

#: A pipe has no width, and a table is easier to search when its rows are not folded.
_PIPE_WIDTH = 160


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def print_view(view: RenderableType) -> None:
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(view, crop=False)
