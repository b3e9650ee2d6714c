"""Score a model against labels, and each of its outputs against the float model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.foreground import FOREGROUND_AGREEMENT, FOREGROUND_R_SQUARED, at_positions
from quantize_tool.tasks.measures import AGREEMENT, Measure, Reading, read, row_sums
from quantize_tool.tasks.own_metric import Metric, MetricTally
from quantize_tool.tasks.part_tally import PartTally
from quantize_tool.tasks.parts import Parts
from quantize_tool.tasks.r_squared import r_squared_sums
from quantize_tool.tasks.row_groups import RowReading
from quantize_tool.tasks.task import Outputs, Task
from quantize_tool.tasks.whole_groups import answered

Predict = Callable[[FeedBatch], Outputs]
#: Sees each batch with the outputs of the quantized and of the float model.
Observer = Callable[[FeedBatch, Outputs, Outputs], None]

_EQUAL_VALUES = replace(AGREEMENT, limits=None)
#: On fewer rows a count of right answers is too coarse to choose by.
_ROWS_TO_COUNT = 300


@dataclass(frozen=True)
class Score:
    #: The reading that a user would quote: on labels if there are any, else the worst output's.
    headline: Reading
    readings: tuple[Reading, ...]
    #: The mean of `Task.distillation_loss`, at temperature 1.
    distillation_loss: float
    rows: int
    #: True if the rows hold no foreground or no variation, so that agreeing on them says nothing.
    found_nothing: bool = False
    parts: Parts = field(default_factory=Parts)
    #: How many things were scored, where that may be fewer than the rows, as queries are.
    cases: int | None = None
    #: A sentence on what could not be scored.
    remark: str = ""

    @property
    def drop(self) -> float:
        return self.headline.drop

    @property
    def standard_error(self) -> float:
        return self.headline.standard_error

    @property
    def worst_output(self) -> Reading | None:
        """Among each output's first reading against float, the one that dropped most."""
        return _worst_output(self.readings)

    @property
    def merit(self) -> tuple[float, float]:
        """What to choose between states by, higher being better, and its standard error."""
        found = self.headline
        are_few = (self.cases or self.rows) < _ROWS_TO_COUNT
        if found.against_float or (found.measure.is_coarse and are_few):
            return -self.distillation_loss, self.distillation_loss * math.sqrt(2 / self.rows)
        return found.quantized * (-1 if found.measure.lower_is_better else 1), found.standard_error


class ScoreTally:
    """Gathers a score batch by batch. A batch must hold whole groups of rows."""

    def __init__(self, task: Task, metric: Metric | None = None) -> None:
        self._task, self._rows, self._case_sizes, self._loss = task, 0, list[int](), 0.0
        self._labelled: dict[Measure, tuple[list[Tensor], list[Tensor]]] = {}
        self._compared: dict[tuple[str, Measure], list[Tensor]] = defaultdict(list)
        can_join = all(part.layout.axis == 0 for part in (task, *task.others))
        self._own = None if metric is None else MetricTally(metric, can_join)
        self._apart = PartTally(task) if task.scores_parts else None

    def add(self, batch: FeedBatch, student: Outputs, teacher: Outputs) -> None:
        task, targets = self._task, self._task.targets_of(batch)
        if self._own:
            self._own.add(batch, student, teacher)
        if self._apart:
            self._apart.add(batch, student, teacher, targets)
        if targets is not None:
            for side, outputs in enumerate((student, teacher)):
                found = task.against_labels(task.values(outputs, batch), targets, batch)
                for measure, statistics in found.items():
                    self._labelled.setdefault(measure, ([], []))[side].append(statistics)
        for output, measure, statistics in _against_float(task, student, teacher, batch):
            self._compared[output, measure].append(statistics)
        rows = task.given_rows(batch)
        self._rows += rows
        self._case_sizes += [case.stop - case.start for case in task.cases(batch)]
        self._loss += float(task.distillation_loss(student, teacher, batch)) * rows

    def score(self) -> Score:
        if not self._rows:
            raise InputError("The data has no rows. Give at least one batch.")
        task, loss = self._task, self._loss / self._rows
        by_labels = [_reading(task.output, key, *parts) for key, parts in self._labelled.items()]
        by_float = [_reading(*key, parts) for key, parts in self._compared.items()]
        on_labels = [reading for reading, _ in filter(None, by_labels)]
        if self._own and (by_metric := self._own.reading(task.output)):
            on_labels = [by_metric, *(replace(reading, is_graded=False) for reading in on_labels)]
        # Labels know better than the float model whether a change in the main output did harm.
        ungraded = {other.output for other in task.others if other.weight < 1}
        ungraded |= {task.output} if on_labels else set()
        on_float = [
            replace(reading, is_graded=reading.is_graded and reading.output not in ungraded)
            for reading, _ in filter(None, by_float)
        ]
        headline = next(iter(on_labels), None) or _worst_output(r for r in on_float if r.is_graded)
        is_marked = any(reading.measure is FOREGROUND_AGREEMENT for reading in on_float)
        found_nothing = headline is None or bool(task.foregrounds and not (is_marked or on_labels))
        # A constant output has no R², and an output without positives no agreement on them.
        headline = headline or Reading(
            task.output, AGREEMENT, 100, 100 * (1 - min(loss, 1)), 0, True, False
        )
        readings = *on_labels, *on_float
        by_row = [sides for _, sides in filter(None, (*by_labels, *by_float))]
        # The user's metric comes first, and has no statistics of single rows.
        with_rows = list(zip(readings[len(readings) - len(by_row) :], by_row, strict=True))
        parts = self._apart.parts(with_rows, bool(on_labels)) if self._apart else Parts()
        cases, remark = len(self._case_sizes), task.remark(self._case_sizes)
        return Score(headline, readings, loss, self._rows, found_nothing, parts, cases, remark)


@torch.no_grad()
def score(
    task: Task,
    batches: Iterable[FeedBatch],
    student: Predict,
    teacher: Predict,
    metric: Metric | None = None,
    observers: Sequence[Observer] = (),
) -> Score:
    """Run both models over the batches."""
    tally = ScoreTally(task, metric)
    for batch, sides in answered(task, batches, student, teacher):
        for observe in (tally.add, *observers):
            observe(batch, *sides)
        del sides  # Two batches of a language model's logits take gigabytes.
    return tally.score()


def _against_float(
    task: Task, student: Outputs, teacher: Outputs, batch: FeedBatch
) -> Iterator[tuple[str, Measure, Tensor]]:
    """Each output's statistics. Those on the foreground come first, and so lead."""
    compared = list(task.compared(student, teacher, batch))
    pairs = {part.output: pair for part, *pair in compared}
    marking = {foreground.output: foreground for foreground in task.foregrounds}
    on_foreground = []
    for name, foreground in marking.items():
        found, wanted = map(foreground.marks, pairs[name])
        marked = (found >= 0) | (wanted >= 0)
        on_foreground.append((name, FOREGROUND_AGREEMENT, row_sums(found == wanted, marked)))
        for other, pair in pairs.items():
            values, expected = (at_positions(x, marked) for x in pair)
            has_values = other not in marking or (other == name and not foreground.has_only_scores)
            if has_values and values is not None and expected is not None:
                sums = r_squared_sums(values, expected, marked[..., None], values.shape[-1])
                on_foreground.append((other, FOREGROUND_R_SQUARED, sums))
    own = [
        (part.output, measure, statistics)
        for part, values, expected in compared
        for measure, statistics in part.against_float(values, expected, batch).items()
    ]
    leading = 0 if task.counts_background else 1
    yield from own[:leading] + on_foreground + own[leading:]
    for name, expected in teacher.items():
        if not expected.is_floating_point() and name in student:
            is_alike = student[name].shape == expected.shape
            same = student[name] == expected if is_alike else torch.zeros_like(expected).bool()
            yield name, _EQUAL_VALUES, row_sums(same[None])


def _worst_output(readings: Iterable[Reading]) -> Reading | None:
    leading: dict[str, Reading] = {}
    for reading in readings:
        if reading.against_float:
            leading.setdefault(reading.output, reading)
    return max(leading.values(), key=lambda reading: reading.drop, default=None)


def _reading(
    output: str, measure: Measure, student: list[Tensor], teacher: list[Tensor] | None = None
) -> RowReading | None:
    """The measure's reading, or None if it is not defined on these rows."""
    joined = [torch.cat(parts) for parts in (student, teacher) if parts]
    sides = [found for found in map(measure.prepare, joined) if found is not None]
    if len(sides) < len(joined) or not len(sides[0]) or not (found := read(output, measure, sides)):
        return None
    if joined[0].isnan().any() and not (teacher and joined[1].isnan().any()):
        return replace(found, quantized=math.nan), sides
    return None if math.isnan(found.quantized) else (found, sides)
