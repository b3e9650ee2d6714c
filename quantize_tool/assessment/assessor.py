"""The end of a job: score the file, judge it, and set it beside the float and the int8 file."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantize_tool.assessment import measuring
from quantize_tool.assessment.advice import as_max_size, changes_to_try
from quantize_tool.assessment.generated_text import GeneratedText
from quantize_tool.assessment.notes import closing_notes
from quantize_tool.assessment.scaled_errors import FACTORS, ScaledErrors
from quantize_tool.assessment.size_advice import smallest_close_size
from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.decoding.transcribing import Spelling
from quantize_tool.fitting.curvature import batch_size_for
from quantize_tool.graph.architecture import RowBudget
from quantize_tool.graph.feeding import Feeder
from quantize_tool.inputs import Split
from quantize_tool.job.fitting import Fitted
from quantize_tool.job.job import Job
from quantize_tool.job.request import Request
from quantize_tool.job.scored_rows import rows_to_score
from quantize_tool.outputs.drafts import Drafts
from quantize_tool.outputs.exporting import export_float, export_with_free_sizes
from quantize_tool.report.changed_rows import ChangedRow, ChangedRows
from quantize_tool.report.figures import Int8Peer, Quality
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.verdict import Judgement, excess, judge, sentence
from quantize_tool.run.run import Run
from quantize_tool.runtime.int8_peer import write_int8
from quantize_tool.runtime.low_memory import can_fold
from quantize_tool.runtime.reader import load_onnx, stored_size
from quantize_tool.runtime.steps import open_steps
from quantize_tool.support.errors import QuantizeError
from quantize_tool.support.options import Option
from quantize_tool.support.seeding import own_randomness
from quantize_tool.targets.target import Draft
from quantize_tool.tasks.generated import Generated
from quantize_tool.tasks.measures import AGREEMENT
from quantize_tool.tasks.scoring import Observer, Predict, Score
from quantize_tool.tasks.task import Task

#: onnxruntime's calibration holds every activation of a batch, so its batches are small.
_INT8_BATCH = 8
#: A few large images hold as many values as many small ones.
_INT8_ROWS = RowBudget(2e12, 16, 128)
_STAGE = "Measuring"
_NOT_DECODED = "No text was decoded, and whole answers can collapse while single steps agree."


class Assessor:
    """Takes what it needs of a fitted model at once, so that the model can then be let go.

    A big model's copies and sessions do not all fit in memory together.
    """

    def __init__(
        self,
        job: Job,
        fitted: Fitted,
        request: Request,
        run: Run,
        drafts: Drafts,
        outcome: Outcome,
    ) -> None:
        self.job, self.request, self.run, self._folder = job, request, run, drafts.scratch
        self.rows = rows_to_score(job, fitted.rows, is_fitted=not request.plain_rounding)
        #: The ONNX file that is scored.
        self.path = drafts.main
        if not request.target.is_for_a_runtime:
            self.path = self._folder / "scored.onnx"
            draft = Draft(self.path, translator=job.translator)
            export_with_free_sizes(fitted.model, job.example, request.target, draft)
        total = sum(fitted.layer_errors.values())
        shares = {name: error / total for name, error in fitted.layer_errors.items() if total > 0}
        notes = (*outcome.notes, *closing_notes(job, fitted, request))
        self._outcome = replace(outcome, notes=notes, error_shares=shares)

    def assess(self) -> tuple[Outcome, list[ChangedRow]]:
        """The outcome with all its figures and its verdict, and the rows that changed most."""
        gc.collect()
        self.run.listener.progress(_STAGE, 0)
        outcome, changed = self._judged(self._outcome)
        outcome = self._beside_peers(outcome)
        self.run.listener.progress(_STAGE, 1)
        return outcome, changed

    def _beside_peers(self, outcome: Outcome) -> Outcome:
        """With the size and speed of the float file and of int8. It lets the job go."""
        if shipped := self.job.shipped:
            outcome = replace(outcome, float_bytes=shipped.float_bytes())
            del self.job
            gc.collect()
            if self.run.has_time_limit:
                return outcome
            return replace(outcome, token_ms=measuring.time_tokens(self._folder))
        peers = {name: self._folder / f"{name}.onnx" for name in ("float", "int8")}
        if self.request.target.packs_weights:
            export_float(
                self.job.reference, self.job.example_feed, peers["float"], self.job.translator
            )
            outcome = replace(outcome, float_bytes=stored_size(peers["float"]))
        if not self.request.target.is_for_a_runtime:
            return outcome
        if not (int8 := self._int8(outcome, peers["float"], peers["int8"])):
            del peers["int8"]
        one_row = with_rows(self.job.example_feed, self.job.interface.batch_axes, 1)
        del self.job
        gc.collect()
        latency = measuring.time_files(self.path, peers, one_row)
        int8 = int8 and replace(int8, latency_ms=latency.pop("int8"))
        return replace(outcome, int8=int8, latency_ms=latency)

    def _score(self, task: Task, predict: Predict, observers: Sequence[Observer] = ()) -> Score:
        job, metric = self.job, self.request.settings.metric
        with own_randomness(0):
            batches = job.feeder(self.rows.data)
            return measuring.score_outputs(
                predict, job.reference, task, batches, self.rows.name, metric, observers
            )

    def _judged(self, outcome: Outcome) -> tuple[Outcome, list[ChangedRow]]:
        """The outcome with its quality and verdict, and the rows that changed most."""
        job, task, name = self.job, self.job.scoring_task, self.rows.name
        if task is None:
            text = sentence(judge(None, self.rows.kind), None, name, "")
            return replace(outcome, verdict_text=text), []
        axes, class_names = dict(job.interface.batch_axes), job.metadata["class_names"]
        changed = ChangedRows(task, axes, class_names, job.loaded.tokenizer)
        # What is rare among made-up rows says nothing.
        task = replace(task, scores_parts=bool(job.data), class_names=class_names or ())
        # Made-up text is no label for itself.
        task = task if job.data else replace(task, reads_labels=False)
        metric = self.request.settings.metric
        # Decoding needs the model itself, and the user's metric may not take such outputs.
        is_scalable = outcome.size_curve and job.data and not (task.predicts_tokens or metric)
        scaled = ScaledErrors(task, FACTORS if is_scalable else ())
        score, rows = self._scored_file(task, changed if job.data else None, scaled)
        for other in task.others:
            if other.why_idle:
                self.run.listener.note(
                    f"The output {other.output} is not scored, as {other.why_idle}."
                )
        chance = None if metric else task.chance()
        judgement = judge(score, self.rows.kind, chance)
        is_of_steps = judgement.reading and judgement.reading.measure is AGREEMENT
        if isinstance(task, Generated) and is_of_steps and judgement.verdict == "close":
            judgement = Judgement("unmeasured", judgement.reading, _NOT_DECODED)
        if judgement.verdict in ("close", "degraded"):
            scores = {1.0: score} | scaled.scores()
            outcome = _with_size_advice(outcome, {k: excess(x, chance) for k, x in scores.items()})
        changes = changes_to_try(judgement, self.request, outcome)
        text = sentence(
            judgement, score, name, self.run.listener.call_with(changes) if changes else ""
        )
        quality = Quality.from_score(score, task.name, task.output, name)
        outcome = replace(outcome, quality=quality, verdict=judgement.verdict, verdict_text=text)
        return outcome, rows

    def _scored_file(
        self, task: Task, changed: ChangedRows | None, scaled: ScaledErrors
    ) -> tuple[Score, list[ChangedRow]]:
        """By its outputs on the rows and, if it generates, by the text that it then writes."""
        job, writer = self.job, self.job.writer
        engine: Any = None
        if job.generating:
            engine = open_steps(self._folder, kernels=False)
            task, predict = (
                replace(task, others=()),
                measuring.outputs_of_steps(engine, task.output),
            )
        else:
            predict = measuring.outputs_of_file(self.path, job.reference)
        score = self._score(task, predict, [scaled.add, *([changed.observe] if changed else [])])
        del predict
        if isinstance(writer, Spelling):
            engine = writer.saved_engine(self.path, kernels=False)
        text = (
            writer
            and engine
            and GeneratedText.of(
                writer, self.rows.data, engine, job.loaded.module, self.run.has_time_limit
            )
        )
        if text:
            return text.added_to(score, task.output), text.changed_rows()
        return score, changed.rows if changed else []

    def _int8(self, outcome: Outcome, float_path: Path, path: Path) -> Int8Peer | None:
        """Write onnxruntime's own int8 of the float file to `path`, and score it likewise."""
        job, data = self.job, self.job.rows(Split.TRAINING)
        if self.run.has_time_limit:
            return None
        if not can_fold(load_onnx(self.path)):
            self.run.listener.note("The model is too large to compare with onnxruntime's int8.")
            return None
        size = min(_INT8_BATCH, batch_size_for(job.reference))
        feeder = Feeder(job.reference, [job.example_batch] if data is None else data, size)
        rows = _INT8_ROWS.rows_of(feeder.model)
        feeds = ({n: x.numpy() for n, x in b.feed.items()} for b in feeder.draw(rows, 0))
        try:
            with own_randomness(0):
                form = write_int8(float_path, path, feeds)
            measuring.try_running(path, job.example_batch.kwargs)
            quality, score = outcome.quality, None
            # Ranges from made-up inputs would be unfair to it.
            if (
                quality
                and job.scoring_task
                and job.data
                and not isinstance(job.scoring_task, Generated)
                and (data is not None or form == "dynamic")
            ):
                found = self._score(
                    job.scoring_task, measuring.outputs_of_file(path, job.reference)
                )
                same = (
                    reading
                    for reading in found.readings
                    if (reading.output, reading.measure.name) == (quality.output, quality.measure)
                )
                score = next(same, found.headline).quantized
        except QuantizeError as error:
            self.run.listener.note(f"There is no comparison with int8: {error}")
            return None
        return Int8Peer("dynamic" if form == "dynamic" else "static", stored_size(path), score)


def _with_size_advice(outcome: Outcome, excesses: Mapping[float, float]) -> Outcome:
    weights = sum(layer.weights for layer in outcome.summary.layers)
    size = smallest_close_size(excesses, outcome.size_curve, outcome.quantized_bytes, weights)
    if size is None:
        return outcome
    text = (
        f"Estimate, from this one fit: {Option('max_size', as_max_size(size))} is about the "
        "smallest that would be close."
    )
    return replace(outcome, close_bytes=size, size_advice=text)
