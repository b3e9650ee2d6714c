"""Choose the rows on which a fitted model is judged."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantize_tool.graph.feeding import hold_out
from quantize_tool.inputs import Split
from quantize_tool.job.job import Job
from quantize_tool.report.verdict import RowKind
from quantize_tool.support.batches import Data, Rows, spaced_rows
from quantize_tool.training.tuning import Tuner

_TRAINING_ROWS_TO_SCORE = 1000


@dataclass(frozen=True)
class ScoredRows:
    data: Data
    #: What they are, in words.
    name: str
    kind: RowKind


def rows_to_score(job: Job, others: ScoredRows, is_fitted: bool) -> ScoredRows:
    """The rows of the final score: those that the user kept for it, or else `others`."""
    kind: RowKind = "fitted" if job.shares_rows and is_fitted else "unseen"
    return _given_rows(job, [Split.EVALUATION, Split.VALIDATION], kind) or others


def _given_rows(job: Job, splits: Sequence[Split], kind: RowKind) -> ScoredRows | None:
    """Those of the first of these splits that the user gave."""
    found = ((split, job.rows(split)) for split in splits)
    return next((ScoredRows(x, f"{split} rows", kind) for split, x in found if x is not None), None)


def rows_without_a_fit(job: Job) -> ScoredRows:
    if (data := job.whole_rows(Split.TRAINING)) is None:
        return ScoredRows([job.example_batch], "random inputs", "random")
    return ScoredRows(_some_of(data), "training rows", "unseen")


def rows_beside_the_fit(job: Job, tuner: Tuner) -> ScoredRows:
    """The best of the rows that tuning may see: held-out ones, or else some that it fits on."""
    if rows := _given_rows(job, [Split.VALIDATION], "unseen"):
        return rows
    data, held_out, whole = tuner.data, tuner.held_out, job.whole_rows(Split.TRAINING)
    if whole is None:
        rows_of_ours = _some_of(data) if held_out is None else held_out
        return ScoredRows(rows_of_ours, "synthetic inputs", "synthetic")
    if held_out is not None and whole is not job.rows(Split.TRAINING):
        held_out = hold_out(whole, tuner.settings.seed)[1]  # The same seed holds out the same rows.
    if held_out is None:
        return ScoredRows(_some_of(whole), "training rows", "fitted")
    return ScoredRows(held_out, "held-out training rows", "unseen")


def _some_of(data: Data) -> Data:
    if not isinstance(data, Rows):
        return data
    return spaced_rows(data, _TRAINING_ROWS_TO_SCORE)
