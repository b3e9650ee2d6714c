"""The rows whose outputs changed most, as pictures, masks or text."""

import base64
import colorsys
import heapq
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.task import SHOWN_SIDE, Outputs, Task, first_values, shortened

SHOWN = 6
_MOST_CHARACTERS = 300


@dataclass(frozen=True)
class Cell:
    text: str = ""
    #: A PNG file in base 64.
    picture: str = ""


@dataclass(frozen=True, order=True)
class ChangedRow:
    change: float
    #: Counted from 0 among the rows that were scored.
    number: int
    #: The input, the float model's answer and the quantized model's.
    cells: tuple[Cell, ...] = field(compare=False)


@dataclass
class ChangedRows:
    """Watches the batches of a scoring run, and keeps the few rows that changed most."""

    task: Task
    batch_axes: dict[str, int]
    class_names: Sequence[str] | None = None
    tokenizer: Any = None
    _kept: list[ChangedRow] = field(default_factory=list)
    _seen: int = 0

    @property
    def rows(self) -> list[ChangedRow]:
        return sorted(self._kept, reverse=True)

    def observe(self, batch: FeedBatch, student: Outputs, teacher: Outputs) -> None:
        values, expected = (self.task.values(outputs, batch) for outputs in (student, teacher))
        start, self._seen = self._seen, self._seen + self.task.given_rows(batch)
        if len(values) != len(batch):
            return
        cases, has_windows = self.task.cases(batch), self._seen - start < len(batch)
        changes = self.task.changes(values, expected, batch).nan_to_num(torch.inf)
        for case in changes.topk(min(SHOWN, len(changes))).indices.tolist():
            change, rows = float(changes[case]), cases[case]
            if change <= (self._kept[0].change if len(self._kept) == SHOWN else 0):
                return
            count = rows.stop - rows.start
            feed = {
                n: batch.feed[n].narrow(a, rows.start, count) for n, a in self.batch_axes.items()
            }
            one = FeedBatch(batch.feed | feed, None, count=count, origins=batch.origins[rows])
            answers = self.task.shown(values[rows], expected[rows], one, self._name)
            cells = self._input(one), *(_cell(answer) for answer in reversed(answers))
            keep: Callable[..., Any] = heapq.heappush
            keep = heapq.heappushpop if len(self._kept) == SHOWN else keep
            keep(
                self._kept, ChangedRow(change, start + (case if has_windows else rows.start), cells)
            )

    def _name(self, number: int) -> str:
        if self.task.predicts_tokens and self.tokenizer is not None:
            return repr(self.tokenizer.decode([number]))
        names = self.class_names or ()
        return names[number] if number < len(names) else str(number)

    def _input(self, one: FeedBatch) -> Cell:
        if (text := self.task.shown_input(one)) is not None:
            return _cell(text)
        if self.tokenizer is not None and "input_ids" in one.feed:
            tokens = one.feed["input_ids"].flatten().tolist()
            return _cell(self.tokenizer.decode(tokens, skip_special_tokens=True))
        name, axis = next(iter(self.batch_axes.items()))
        x = one.feed[name].select(axis, 0)
        is_picture = x.ndim == 3 and len(x) in (1, 3) and min(x.shape[1:]) > 1
        return _cell(x.float() if is_picture else first_values(x))


def _cell(shown: str | Tensor) -> Cell:
    """From text, a mask of shape [height, width], or a picture with its channels first."""
    if isinstance(shown, str):
        return Cell(shortened(shown, _MOST_CHARACTERS))
    shown = shown.detach().cpu()
    if shown.is_floating_point():
        # Stretching the range undoes any normalisation, near enough.
        pixels = shown[:3].nan_to_num(0, 0, 0).expand(3, -1, -1).movedim(0, -1)
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12)
    else:
        hues = (colorsys.hsv_to_rgb(n * 0.618 % 1, 0.7, 1) for n in range(int(shown.max())))
        pixels = torch.tensor([(0.1, 0.1, 0.1), *hues])[shown]
    image = Image.fromarray((255 * pixels).round().byte().contiguous().numpy())
    image.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
    image.save(file := io.BytesIO(), "PNG")
    return Cell(picture=base64.b64encode(file.getvalue()).decode())
