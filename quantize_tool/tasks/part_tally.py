"""Gather, batch by batch, what the parts of every output are judged by."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.parts import Parts
from quantize_tool.tasks.rare import CLASSES, Hits, PartKind, Tally, class_overlaps
from quantize_tool.tasks.row_groups import RowReading, by_length, gross_errors, long_rows, row_sizes
from quantize_tool.tasks.task import Outputs, Task

_MARKED_CLASSES = PartKind("marked class", "marked classes")


class PartTally:
    def __init__(self, task: Task) -> None:
        self._task, self._sizes = task, list[Tensor]()
        self._tallies: dict[tuple[str, PartKind, bool], Tally] = {}
        self._outputs = {part.output for part in (task, *task.others) if part.weight >= 1}

    def add(
        self, batch: FeedBatch, student: Outputs, teacher: Outputs, targets: Tensor | None
    ) -> None:
        sizes = row_sizes(batch)
        is_grouped = self._task.scores_groups
        self._sizes.append(self._task.by_case(sizes, batch, 0).sum(1) if is_grouped else sizes)
        marking = {foreground.output: foreground for foreground in self._task.foregrounds}
        for task, values, expected in self._task.compared(student, teacher, batch):
            if task.output not in self._outputs:
                continue
            hits = task.hits(values, expected, None, batch)
            if not hits and (foreground := marking.get(task.output)):
                found, wanted = foreground.marks(values), foreground.marks(expected)
                count = foreground.class_count(values)
                overlaps = [class_overlaps(x, wanted, count) for x in (found, wanted)]
                hits = {_MARKED_CLASSES: (overlaps[0], overlaps[1])}
            self._count(task.output, hits, True)
            if task is self._task and targets is not None:
                self._count(task.output, task.hits(values, expected, targets, batch), False)

    def _count(self, output: str, hits: Hits, against_float: bool) -> None:
        for kind, sides in hits.items():
            key = output, kind, against_float
            self._tallies.setdefault(key, Tally(*key)).add(*sides)

    def parts(self, readings: Sequence[RowReading], has_labels: bool) -> Parts:
        """The parts that dropped. `has_labels`: the main output was scored on labels."""
        task, sizes = self._task, torch.cat(self._sizes)
        suspects, main_tallies = [], []
        for tally in self._tallies.values():
            is_main = tally.output == task.output
            is_graded = (
                not tally.against_float or (tally.output, tally.kind, False) not in self._tallies
            )
            is_lenient = is_main and has_labels and tally.against_float
            suspects += tally.suspects(task.class_names if is_main else (), is_graded, is_lenient)
            main_tallies += [tally] if is_main and is_graded else []
        readings = [
            (reading, sides)
            for reading, sides in readings
            if reading.output in self._outputs and reading.measure.limits
            if len(sides[0]) == len(sizes)
        ]
        suspects += [*long_rows(readings, sizes, task.case_names), *gross_errors(readings)]
        breakdown = [found for tally in main_tallies for found in tally.worst(task.class_names)]
        for found in [found for found in readings if found[0].output == task.output][:1]:
            breakdown += by_length(found, sizes, task.case_names)
        return Parts(
            tuple(sorted(suspects, key=lambda part: part.luck)),
            next(filter(None, (tally.too_few(task.class_names) for tally in main_tallies)), ""),
            any(tally.kind is CLASSES and tally.occurring == 1 for tally in main_tallies),
            tuple(breakdown),
        )
