"""Progress and notes go to standard error, and the result alone to standard output."""

import contextlib
import shlex
import sys
from collections.abc import Iterator, Mapping

from quantize_tool.cli.flags import as_flag, flag_of
from quantize_tool.report.display import Display
from quantize_tool.support.errors import explaining_memory
from quantize_tool.support.files import explaining_full_disk
from quantize_tool.support.options import Option


class CommandDisplay(Display):
    """Names options by their flags. `given` holds those of this command that are not at default."""

    def __init__(self, model: str = "", given: Mapping[str, object] | None = None) -> None:
        super().__init__()
        self._model, self._given = model, dict(given or {})

    def spell(self, option: Option) -> str:
        return as_flag(option)

    def call_with(self, changes: Mapping[str, object]) -> str:
        words = ["quantize-tool", "convert", self._model]
        for name, value in (self._given | {"resume": None} | dict(changes)).items():
            flag = flag_of(name)
            for each in value if isinstance(value, list | tuple) else [value]:
                if each is not None and each is not False:
                    words += [flag] if each is True else [flag, str(each)]
        return shlex.join(words)


@contextlib.contextmanager
def working(display: CommandDisplay | None = None) -> Iterator[CommandDisplay]:
    """Whatever a user's model prints meanwhile goes to standard error too."""
    display = display or CommandDisplay()
    with (
        contextlib.redirect_stdout(sys.stderr),
        display.shown(),
        explaining_memory(),
        explaining_full_disk(),
    ):
        yield display
