"""Show a run's progress and notes on standard error."""

import contextlib
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from quantize_tool.support.listener import Listener
from quantize_tool.support.plain_text import escaped

#: Where there is no terminal to redraw, a line is logged this often.
_LOG_SECONDS = 30


class Display(Listener):
    def __init__(self) -> None:
        # Under torchrun every process has the same things to say.
        self._console = Console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")
        self.bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}"),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self.bar.add_task("Loading", total=None, detail="")
        self._stage = ""
        self.notes: list[str] = []

    @contextlib.contextmanager
    def shown(self) -> Iterator[Self]:
        with contextlib.nullcontext() if self.bar.disable else self.bar:
            yield self

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            self._say(message)

    def _say(self, line: str) -> None:
        self._console.print(
            escaped(line), markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def progress(self, stage: str, done: float, loss: float | None = None, rows: int = 0) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._started, self._first_done, self._rows = stage, now, done, -rows
            self._loss, self._logged = loss, now - _LOG_SECONDS
        self._rows += rows
        parts, elapsed = [], now - self._started
        if loss is not None:
            self._loss = loss if self._loss is None else 0.95 * self._loss + 0.05 * loss
            parts.append(f"loss {self._loss:.4f}")
        if self._rows > 0 and elapsed > 0:
            rate = self._rows / elapsed
            parts.append(f"{rate:,.0f} rows/s" if rate >= 10 else f"{rate:.2g} rows/s")
        if self._first_done < done < 1:
            left = elapsed * (1 - done) / (done - self._first_done)
            parts.append(f"{timedelta(seconds=round(left))} left")
        detail = ", ".join(parts)
        self.bar.update(
            self._task, description=escaped(stage), total=1, completed=done, detail=detail
        )
        is_due = now - self._logged >= _LOG_SECONDS or (done == 1 and loss is not None)
        if self.bar.disable and is_due:
            self._logged = now
            self._say(f"{stage} {done:.0%} {detail}".strip() if done else stage)
        if done == 1:
            self._stage = ""
