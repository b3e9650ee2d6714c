"""Score a model against labels, and against the float model."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL, FeedBatch
from quantize_tool.tasks.task import Task

Outputs = dict[str, Tensor]
Predict = Callable[[FeedBatch], Outputs]
Metric = Callable[[Outputs, Tensor], float | Tensor]


@dataclass(frozen=True)
class Score:
    """In points out of 100, higher being better; a user's metric keeps its own unit."""

    #: "accuracy", "R²" or "metric"; "agreement" where there are no labels.
    measure: str
    quantized: float
    float_model: float
    #: The share of equal decisions, or R² against the float model's values.
    agreement: float
    #: The squared error against the float model's outputs, over their variance.
    output_error: float
    rows: int

    @property
    def drop(self) -> float:
        return self.float_model - self.quantized

    @property
    def noise(self) -> float:
        """One standard error of the drop, where it is a count of rows."""
        if self.measure not in ("accuracy", "agreement"):
            return 0
        return 10 * math.sqrt(max(100 - self.agreement, 0) / self.rows)


class _Tally:
    """Streams the share of equal decisions, or R² for values."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._count = self._wrong = self._sum = self._squares = 0.0

    def add(self, found: Tensor, expected: Tensor) -> None:
        found, expected = found.cpu().double().flatten(), expected.cpu().double().flatten()
        counted = expected != IGNORED_LABEL if self._exact else expected.isfinite()
        found, expected = found[counted], expected[counted]
        self._count += len(expected)
        self._wrong += float((found != expected if self._exact else (found - expected) ** 2).sum())
        self._sum += float(expected.sum())
        self._squares += float(expected.square().sum())

    @property
    def error(self) -> float:
        count = max(self._count, 1)
        return self._wrong / (
            count if self._exact else max(self._squares - self._sum**2 / count, 1e-30)
        )

    @property
    def points(self) -> float:
        return 100 * (1 - self.error)


@torch.no_grad()
def score(
    task: Task,
    samples: Iterable[FeedBatch],
    student: Predict,
    teacher: Predict,
    metric: Metric | None = None,
) -> Score:
    exact = task.kind != "values"
    tallies, agreement, error = (_Tally(exact), _Tally(exact)), _Tally(exact), _Tally(False)
    rows, labelled, metric_sums = 0, False, [0.0, 0.0]
    for sample in samples:
        outputs = student(sample), teacher(sample)
        mains = [task.main(found) for found in outputs]
        decisions = [task.decisions(main) for main in mains]
        agreement.add(*decisions)
        error.add(*mains)
        rows += len(sample)
        if sample.labels is not None:
            labelled = True
            for side in (0, 1):
                if metric is not None:
                    metric_sums[side] += float(metric(outputs[side], sample.labels)) * len(sample)
                elif task.is_certain:
                    tallies[side].add(decisions[side], task.targets(sample.labels, mains[side]))
    common = agreement.points, error.error, rows
    if labelled and metric is not None:
        return Score("metric", metric_sums[0] / rows, metric_sums[1] / rows, *common)
    if labelled and task.is_certain:
        return Score("accuracy" if exact else "R²", tallies[0].points, tallies[1].points, *common)
    return Score("agreement", agreement.points, 100.0, *common)
