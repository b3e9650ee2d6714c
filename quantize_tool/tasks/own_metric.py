"""Score with the user's own metric."""

import math
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option
from quantize_tool.tasks.measures import Measure, Reading, mean_of, shares
from quantize_tool.tasks.task import Outputs

#: A mean over the rows, with higher being better.
Metric = Callable[[Outputs, Tensor], float]

METRIC = Measure("metric", mean_of, shares(0.02, 0.2), "")
_MOST_VALUES = 1 << 25
#: The standard error comes from the spread over this many parts of the rows.
_PARTS = 8


class MetricTally:
    """Calls the metric on as many rows at once as fit, since F1 or IoU is no mean of batches."""

    def __init__(self, metric: Metric, can_join: bool) -> None:
        """`can_join` says that every output has its rows on the first axis."""
        self._metric, self._can_join = metric, can_join
        self._held: list[tuple[Outputs, Outputs, Tensor]] = []
        self._held_rows = self._rows = 0
        self._sums, self._drops = [0.0, 0.0], list[float]()

    def add(self, batch: FeedBatch, student: Outputs, teacher: Outputs) -> None:
        if batch.labels is None:
            return
        tensors = *student.values(), batch.labels
        if self._held:
            earlier = *self._held[0][0].values(), self._held[0][2]
            is_alike = all(
                a.shape[1:] == b.shape[1:] for a, b in zip(tensors, earlier, strict=True)
            )
            values = sum(x.numel() for x in tensors) / len(batch) * (self._held_rows + len(batch))
            if not is_alike or values > _MOST_VALUES:
                self._measure()
        self._held.append((student, teacher, batch.labels))
        self._held_rows += len(batch)
        self._can_join &= all(x.shape[:1] == (len(batch),) for x in tensors)
        if not self._can_join:
            self._measure()

    def _measure(self) -> None:
        *sides, labels = zip(*self._held, strict=True)
        joined = [
            {name: _joined([part[name] for part in side]) for name in side[0]} for side in sides
        ]
        all_labels, rows = _joined(labels), self._held_rows
        values = [self._metric(outputs, all_labels) for outputs in joined]
        self._sums = [total + value * rows for total, value in zip(self._sums, values, strict=True)]
        self._held, self._held_rows, self._rows = [], 0, self._rows + rows
        if not self._can_join or rows < 2 * _PARTS:
            self._drops.append(values[1] - values[0])
            return
        for part in (slice(start, None, _PARTS) for start in range(_PARTS)):
            try:
                student, teacher = (
                    self._metric({name: y[part] for name, y in outputs.items()}, all_labels[part])
                    for outputs in joined
                )
            except InputError:
                continue  # A part may lack what the metric needs, such as a second class.
            self._drops.append(teacher - student)

    def reading(self, output: str) -> Reading | None:
        if self._held:
            self._measure()
        if not self._rows:
            return None
        quantized, float_model = (total / self._rows for total in self._sums)
        if not math.isfinite(float_model):
            raise InputError(
                f"{Option('metric')} gave {float_model} for the float model, which is no number."
            )
        drops = list(filter(math.isfinite, self._drops))
        error = statistics.stdev(drops) / math.sqrt(len(drops)) if len(drops) > 1 else 0.0
        return Reading(output, METRIC, float_model, quantized, error, False, True)


def _joined(parts: "list[Tensor] | tuple[Tensor, ...]") -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
