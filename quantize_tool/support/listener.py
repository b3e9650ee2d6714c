"""Where a run reports its notes and progress."""

from collections.abc import Mapping

from quantize_tool.support.options import Option, as_keyword
from quantize_tool.support.plain_text import escaped


class Listener:
    """Hears how a run goes. This one stays silent; a subclass can log or draw what it hears.

    Example:
        >>> class Log(qt.Listener):
        ...     def note(self, message):
        ...         print(message)
        >>> Log().note("Passed to quantize as `listener`, it prints each note.")
        Passed to quantize as `listener`, it prints each note.
    """

    def note(self, message: str) -> None:
        """Something that the user should know."""

    def progress(self, stage: str, done: float, loss: float | None = None, rows: int = 0) -> None:
        """`done` runs from 0 to 1, and `rows` were processed since the last call."""

    def spell(self, option: Option) -> str:
        """The option as this listener's user writes it."""
        return as_keyword(option)

    def call_with(self, changes: Mapping[str, object]) -> str:
        """The call that started the run, with these keywords set. None removes one."""
        keywords = ", ".join(f"{name}={value!r}" for name, value in changes.items())
        return f"qt.quantize(..., {keywords})"


class RecordingListener(Listener):
    """Keeps each note once, as plain text, and passes everything on to another listener."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.notes: list[str] = []

    def note(self, message: str) -> None:
        if (message := escaped(message)) not in self.notes:
            self.notes.append(message)
            self._listener.note(message)

    def progress(self, stage: str, done: float, loss: float | None = None, rows: int = 0) -> None:
        self._listener.progress(stage, done, loss, rows)

    def call_with(self, changes: Mapping[str, object]) -> str:
        return self._listener.call_with(changes)
