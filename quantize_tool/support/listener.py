"""Where a run reports its notes and progress."""


class Listener:
    """Hears how a run goes. This one stays silent."""

    def note(self, message: str) -> None:
        """Something that the user should know."""

    def progress(self, stage: str, done: float, loss: float | None = None, rows: int = 0) -> None:
        """`done` runs from 0 to 1, and `rows` were processed since the last call."""
