"""The `convert` command's job."""

import gc
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from quantize_tool import inputs
from quantize_tool.api import checkpoints, measuring
from quantize_tool.api.converting import combine_choices
from quantize_tool.api.exporting import export_float, export_quietly
from quantize_tool.api.fitting import Fitted, TuningOptions, fit
from quantize_tool.api.loading import Job, Sources, open_job
from quantize_tool.api.output_files import OutputFiles, write_report
from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.capture.signature import Feed
from quantize_tool.fitting.calibration import calibration_rows
from quantize_tool.graph.architecture import default_batch_size
from quantize_tool.graph.plan import make_plan, recipe_of
from quantize_tool.report.distributions import distributions
from quantize_tool.report.layers import summary
from quantize_tool.report.outcome import Outcome, Quality
from quantize_tool.runtime.library import MISSING, find_library
from quantize_tool.runtime.reader import stored_size
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.support.batches import Data, FeedBatch
from quantize_tool.support.errors import QuantizeError
from quantize_tool.support.listener import Listener
from quantize_tool.support.seeding import own_randomness
from quantize_tool.targets.writing import check_target
from quantize_tool.training import distributed
from quantize_tool.training.budget import BudgetMissed
from quantize_tool.training.feeding import Feeder
from quantize_tool.training.store import Store
from quantize_tool.validation.checks import Validation

_NOT_ACCURACY = "No real data was used: the figures come from {} and are not accuracy."


@dataclass(frozen=True)
class Choices:
    """The flags that say which layer gets which precision."""

    scheme: str | None = None
    activations: str | None = None
    keep: tuple[str, ...] = ()
    quantize_all: bool = False
    recipe: Path | None = None

    def combined(self) -> Recipe:
        recipe = Recipe.load(self.recipe) if self.recipe else None
        return combine_choices(recipe, self.scheme, self.activations, self.keep, self.quantize_all)


def load_with_recipe(
    sources: Sources, choices: Choices, listener: Listener
) -> tuple[inputs.LoadedModel, Recipe]:
    if sources.definition is None:
        choices.combined()  # Fail at once; a --model file may still register the scheme.
    loaded = inputs.load_model(sources.model_source(), trust=sources.trust, notify=listener.note)
    return loaded, choices.combined()


def convert_job(
    sources: Sources,
    choices: Choices,
    tuning: TuningOptions,
    output: Path | None,
    target: str,
    listener: Listener,
) -> Outcome | None:
    """None in every process but the first, which alone writes files."""
    check_target(target)
    if output is not None:
        OutputFiles(output).check([])
    is_open_search = tuning.max_drop is not None and not (choices.scheme or choices.recipe)
    if is_open_search:
        choices = replace(choices, scheme="binary")
    loaded, recipe = load_with_recipe(sources, choices, listener)
    label = "mixed" if is_open_search else recipe.scheme.partition(":")[0]
    outputs = OutputFiles(output or loaded.folder / f"{loaded.stem}.{label}.onnx")
    outputs.check(loaded.files)
    job = open_job(sources, loaded, listener, trainable=not tuning.plain_rounding)
    outputs.check(job.files)
    plan = make_plan(job.captured, recipe)
    _check_data(job, listener)
    store = Store(outputs.state)
    try:
        with distributed.process_group(tuning.device):
            fitted = fit(job, plan, tuning, target, store, listener)
            if distributed.rank():
                return None
    except BaseException as error:
        store.remove(keep_work=not isinstance(error, BudgetMissed))
        raise
    fitted.model.quantization.metadata = job.metadata
    validation = _publish(fitted, job, outputs, target, listener)
    files = {"onnx": outputs.onnx, "checkpoint": outputs.checkpoint, "report": outputs.report}
    if choices.recipe and outputs.recipe.exists() and choices.recipe.samefile(outputs.recipe):
        listener.note(f"{outputs.recipe} is an input, so it was left as it is.")
    else:
        recipe_of(fitted.model.quantization.plan, recipe).save(outputs.recipe)
        files["recipe"] = outputs.recipe
    if not tuning.plain_rounding:
        store.remove()
    layers, histograms = summary(fitted.model), distributions(fitted.model)
    notes = (
        *layers.notes,
        *validation.notes,
        *_run_notes(job, fitted, tuning),
        *([] if find_library() else [MISSING]),
    )
    outcome = Outcome(
        label,
        layers,
        validation,
        {role: str(path) for role, path in files.items()},
        stored_size(outputs.onnx),
        notes=notes,
        losses=tuple(fitted.history.losses),
    )
    samples, rows_name = _scoring_rows(job, fitted)
    # A big model's copies and sessions do not all fit in memory at once, so each goes when done.
    del fitted, loaded
    gc.collect()
    listener.progress("Measuring", 0)
    with tempfile.TemporaryDirectory() as folder:
        quality = _quality(outputs.onnx, job, samples, rows_name)
        float_path, feed = Path(folder, "float.onnx"), _one_row(job)
        export_float(job.reference, job.captured.signature.feed(job.example), float_path)
        del job, samples
        gc.collect()
        latency = measuring.time_files(outputs.onnx, float_path, feed)
        outcome = replace(
            outcome, quality=quality, float_bytes=stored_size(float_path), latency_ms=latency
        )
    listener.progress("Measuring", 1)
    write_report(outcome, histograms)
    return outcome


def _feeder(job: Job, data: Data) -> Feeder:
    reference = job.reference
    return Feeder(reference, data, default_batch_size(reference))


def _check_data(job: Job, listener: Listener) -> None:
    rows = min(256, calibration_rows(job.reference))
    for role, found in job.data.items():
        with own_randomness(0):
            samples = list(_feeder(job, found.data).draw(rows, 0))
        if job.scoring_task is not None:
            measuring.warn_if_near_chance(job.reference, job.scoring_task, samples, role, listener)


def _publish(
    fitted: Fitted, job: Job, outputs: OutputFiles, target: str, listener: Listener
) -> Validation:
    """The checkpoint is safe before the export starts, and replaces an earlier one only after."""
    listener.progress("Exporting and validating", 0)
    outputs.state.mkdir(exist_ok=True)
    waiting = outputs.state / outputs.checkpoint.name
    checkpoints.save(fitted.model, waiting)
    try:
        validation = export_quietly(fitted.model, job.example, outputs.onnx, target)
    except QuantizeError as error:
        raise type(error)(f"{error} The quantized model is kept as {waiting}.") from error
    waiting.replace(outputs.checkpoint)
    if not any(outputs.state.iterdir()):
        outputs.state.rmdir()
    listener.progress("Exporting and validating", 1)
    return validation


def _run_notes(job: Job, fitted: Fitted, tuning: TuningOptions) -> list[str]:
    notes, history = [], fitted.history
    if not job.data:
        notes.append(
            _NOT_ACCURACY.format("random inputs" if tuning.plain_rounding else "synthetic inputs")
        )
    if "--data" not in job.data and not tuning.plain_rounding:
        if job.data:
            notes.append("No real data was used for tuning, only synthetic inputs.")
        notes.append(
            "A large network can lose all its accuracy without real data. Check it with "
            "--eval-data, or give a hundred unlabelled rows with --data."
        )
    if history.kept_step != len(history.losses):
        notes.append(
            f"The state after step {history.kept_step} of {len(history.losses)} scored best on "
            "the held-out rows, and was kept."
        )
    return notes


def _scoring_rows(job: Job, fitted: Fitted) -> tuple[Iterable[FeedBatch], str]:
    for role in ("--eval-data", "--val-data"):
        if (data := job.rows(role)) is not None:
            return _feeder(job, data), f"{role} rows"
    if fitted.rows is not None:
        return _feeder(job, fitted.rows), fitted.rows_name
    return _feeder(job, [job.example]), "random inputs"


def _quality(path: Path, job: Job, samples: Iterable[FeedBatch], name: str) -> Quality | None:
    if job.scoring_task is None:
        return None
    with own_randomness(0):
        return measuring.file_quality(path, job.reference, job.scoring_task, samples, name)


def _one_row(job: Job) -> Feed:
    feed = job.captured.signature.feed(job.example)
    return with_rows(feed, job.captured.batch_axes, 1)
