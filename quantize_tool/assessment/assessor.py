"""The end of a job: score the file, judge it, and set it beside the float and the int8 file."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from quantize_tool.assessment import measuring
from quantize_tool.assessment.advice import Run, changes_to_try
from quantize_tool.graph.feeding import Feeder
from quantize_tool.job.fitting import Fitted, TuningOptions
from quantize_tool.job.opening import Job
from quantize_tool.report.outcome import Int8, Outcome, Quality
from quantize_tool.report.samples import ChangedRow, ChangedRows
from quantize_tool.report.verdict import RowKind, judge, sentence
from quantize_tool.runtime.int8_peer import write_int8
from quantize_tool.runtime.low_memory import can_fold
from quantize_tool.runtime.reader import load_onnx, stored_size
from quantize_tool.support.batches import Data
from quantize_tool.support.errors import QuantizeError
from quantize_tool.support.listener import Listener
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.scoring import Score
from quantize_tool.tasks.task import Task

#: onnxruntime's calibration holds every activation of a batch, so its batches are small.
_INT8_ROWS, _INT8_BATCH = 128, 8


@dataclass(frozen=True)
class Assessor:
    job: Job
    tuning: TuningOptions
    #: The ONNX file that is scored.
    path: Path
    #: The rows that are scored, and what they are.
    data: Data
    name: str
    kind: RowKind

    @classmethod
    def of(
        cls, job: Job, fitted: Fitted, tuning: TuningOptions, path: Path, is_reused: bool
    ) -> "Assessor":
        """On the best rows at hand. `is_reused` says that they are also among those to fit on."""
        kind: RowKind = "fitted" if is_reused and not tuning.plain_rounding else "unseen"
        for role in ("--eval-data", "--val-data"):
            if (data := job.rows(role)) is not None:
                return cls(job, tuning, path, data, f"{role} rows", kind)
        if fitted.rows is None:
            return cls(job, tuning, path, [job.example_batch], "random inputs", "random")
        if fitted.rows_name == "training rows" and not tuning.plain_rounding:
            kind = "fitted"
        return cls(
            job, tuning, path, fitted.rows, fitted.rows_name, kind if job.data else "synthetic"
        )

    def _score(self, task: Task, path: Path, changed: ChangedRows | None = None) -> Score:
        job, metric = self.job, self.tuning.settings.metric
        # Made-up text is no label for itself.
        task = task if job.data else replace(task, reads_labels=False)
        with own_randomness(0):
            batches = job.feeder(self.data)
            return measuring.score_file(
                path,
                job.reference,
                task,
                batches,
                self.name,
                metric,
                changed.observe if changed else None,
            )

    def judged(
        self, outcome: Outcome, run: Run, listener: Listener
    ) -> tuple[Outcome, list[ChangedRow]]:
        """The outcome with its quality and verdict, and the rows that changed most."""
        job, task, name = self.job, self.job.scoring_task, listener.spell(self.name)
        if task is None:
            text = sentence(judge(None, self.kind), None, name, "")
            return replace(outcome, verdict_text=text), []
        axes, class_names = dict(job.captured.batch_axes), job.metadata["class_names"]
        changed = ChangedRows(task, axes, class_names, job.loaded.tokenizer)
        # What is rare among made-up rows says nothing.
        task = replace(task, scores_parts=bool(job.data), class_names=class_names or ())
        score = self._score(task, self.path, changed if job.data else None)
        for other in task.others:
            if other.why_idle:
                listener.note(f"The output {other.output} is not scored, as {other.why_idle}.")
        judgement = judge(score, self.kind, None if self.tuning.settings.metric else task.chance())
        changes = changes_to_try(judgement, run)
        text = sentence(judgement, score, name, listener.call_with(changes) if changes else "")
        quality = Quality.from_score(score, task.name, task.output, name)
        outcome = replace(outcome, quality=quality, verdict=judgement.verdict, verdict_text=text)
        return outcome, changed.rows

    def int8(
        self, outcome: Outcome, float_path: Path, path: Path, listener: Listener
    ) -> Int8 | None:
        """Write onnxruntime's own int8 of the float file to `path`, and score it likewise."""
        job, data = self.job, self.job.rows("--data")
        if self.tuning.settings.deadline < math.inf:
            return None
        if not can_fold(load_onnx(self.path)):
            listener.note("The model is too large to compare with onnxruntime's int8.")
            return None
        feeder = Feeder(job.reference, [job.example_batch] if data is None else data, _INT8_BATCH)
        feeds = ({n: x.numpy() for n, x in b.feed.items()} for b in feeder.draw(_INT8_ROWS, 0))
        try:
            with own_randomness(0):
                form = write_int8(float_path, path, feeds)
            measuring.check_runs(path, job.example_batch.kwargs)
            quality, score = outcome.quality, None
            # Ranges from made-up inputs would be unfair to it.
            if (
                quality
                and job.scoring_task
                and job.data
                and (data is not None or form == "dynamic")
            ):
                found = self._score(job.scoring_task, path)
                same = (
                    reading
                    for reading in found.readings
                    if (reading.output, reading.measure.name) == (quality.output, quality.measure)
                )
                score = next(same, found.headline).quantized
        except QuantizeError as error:
            listener.note(f"There is no comparison with int8: {error}")
            return None
        return Int8("dynamic" if form == "dynamic" else "static", stored_size(path), score)
