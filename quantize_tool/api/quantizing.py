"""The job behind `quantize` and the `convert` command: load, plan, fit, write, score, report."""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from quantize_tool import inputs
from quantize_tool.api import pretrained
from quantize_tool.api.converting import combine_choices
from quantize_tool.api.exporting import export_float, export_with_free_sizes, write_draft
from quantize_tool.assessment import measuring
from quantize_tool.assessment.advice import Run
from quantize_tool.assessment.assessor import Assessor
from quantize_tool.assessment.error_shares import as_shares, errors_alone
from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.capture.signature import Feed
from quantize_tool.formats.archives import StrPath
from quantize_tool.graph.plan import make_plan, recipe_of
from quantize_tool.job.fitting import Fitted, TuningOptions, fit
from quantize_tool.job.opening import Job, Sources, open_job
from quantize_tool.job.preflight import check_job
from quantize_tool.outputs.drafts import Drafts, drafting
from quantize_tool.outputs.output_files import OutputFiles
from quantize_tool.report.distributions import distributions
from quantize_tool.report.outcome import Outcome
from quantize_tool.run import distributed
from quantize_tool.run.store import Store
from quantize_tool.runtime.reader import stored_size
from quantize_tool.schemes.presets import FLOAT, Scheme
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.search.budget import BudgetMissed
from quantize_tool.support.errors import InputError, QuantizeError
from quantize_tool.support.files import explaining_full_disk, scratch_folder
from quantize_tool.support.listener import Listener, Notebook
from quantize_tool.support.seeding import own_randomness
from quantize_tool.targets.qonnx_plan import with_fixed_ranges
from quantize_tool.targets.writing import check_target

_NOT_ACCURACY = "No real data was used: the figures come from {} and are not accuracy."


@dataclass(frozen=True)
class Choices:
    """The options that say which layer gets which precision."""

    scheme: str | Scheme | None = None
    activations: str | None = None
    keep: tuple[str, ...] = ()
    quantize_all: bool = False
    recipe: Recipe | StrPath | None = None

    @property
    def recipe_file(self) -> Path | None:
        return None if isinstance(self.recipe, Recipe | None) else Path(self.recipe)

    def combined(self) -> Recipe:
        recipe = self.recipe if isinstance(self.recipe, Recipe | None) else Recipe.load(self.recipe)
        return combine_choices(recipe, self.scheme, self.activations, self.keep, self.quantize_all)


def load_with_recipe(
    sources: Sources, choices: Choices, listener: Listener
) -> tuple[inputs.LoadedModel, Recipe]:
    if sources.definition is None:
        choices.combined()  # Fail at once; a --model file may still register the scheme.
    return sources.load_model(listener), choices.combined()


def convert_job(
    sources: Sources,
    choices: Choices,
    tuning: TuningOptions,
    output: Path | None,
    target: str,
    notebook: Notebook,
    return_model: bool,
    save_pretrained: Path | None = None,
) -> Outcome | None:
    """None in every process but the first, which alone writes files."""
    check_target(target)
    if target == "qonnx" and tuning.max_size is not None:
        raise InputError(
            "A qonnx file stores every weight as a float, so --max-size cannot apply to it. "
            "Convert with --max-size, then export the checkpoint with --target qonnx."
        )
    given = _given_options(sources, choices, tuning)
    is_open_search = bool(given & {"max_drop", "max_size"}) and not given & {"scheme", "recipe"}
    if is_open_search:
        choices = replace(choices, scheme="binary" if tuning.max_size is None else "twn")
    with explaining_full_disk(), contextlib.ExitStack() as held:
        with distributed.process_group(tuning.device):
            if output is not None:
                outputs = held.enter_context(_claimed(OutputFiles.named(output, target), []))
            loaded, recipe = load_with_recipe(sources, choices, notebook)
            label = "mixed" if is_open_search else recipe.scheme.partition(":")[0]
            if output is None:
                default = OutputFiles.beside(loaded.folder, loaded.stem, label, target)
                outputs = held.enter_context(_claimed(default, loaded.files))
            outputs.check([*loaded.files, *filter(None, [choices.recipe_file])])
            if save_pretrained:
                pretrained.check_request(save_pretrained, loaded, target, outputs.paths)
            job = open_job(sources, loaded, notebook, trainable=not tuning.plain_rounding)
            outputs.check(job.files)
            saved = save_pretrained and pretrained.PretrainedFolder.prepare(
                save_pretrained, job.loaded, job.captured, job.metadata, notebook.note
            )
            plan = make_plan(job.captured, recipe)
            if target == "qonnx":
                plan = with_fixed_ranges(job.captured, plan, recipe, notebook.note)
            is_reused = check_job(job, tuning.settings, notebook)
            store = held.enter_context(_resumable(outputs, tuning, notebook))
            fitted = fit(job, plan, tuning, target, store, notebook)
            if distributed.rank():
                return None
        drafts = held.enter_context(drafting(outputs))
        fitted.model.quantization.metadata = job.metadata
        drafts.add_checkpoint(fitted.model)
        held.enter_context(_keeping_checkpoint(drafts, fitted.model.quantization.calibrated))
        drafts.add_text("recipe", recipe_of(fitted.model.quantization.plan, recipe).as_toml())
        outcome = _write(fitted, job, drafts, label, notebook)
        if saved:
            outcome = saved.added_to(drafts, outcome, fitted.model, notebook)
        notes = *outcome.notes, *_run_notes(job, fitted, tuning, target)
        histograms, plan = distributions(fitted.model), fitted.model.quantization.plan
        folder = held.enter_context(scratch_folder())
        scored = drafts.main
        if not outcome.is_for_a_runtime:
            scored = folder / "scored.onnx"
            export_with_free_sizes(fitted.model, job.example, scored, target)
        assessor, errors = Assessor.of(job, fitted, tuning, scored, is_reused), fitted.layer_errors
        outcome = replace(outcome, model=fitted.model if return_model else None)
        # A big model's copies and sessions do not all fit in memory at once: each goes when done.
        del fitted, loaded, saved
        gc.collect()
        notebook.progress("Measuring", 0)
        with own_randomness(0):
            errors = errors or errors_alone(job, plan, assessor.data, tuning.settings.deadline)
        outcome = replace(outcome, error_shares=as_shares(errors))
        size = None if target == "qonnx" else outcome.quantized_bytes
        run = Run(given, outcome.summary, size, errors, tuning.max_drop, choices.keep)
        outcome, changed = assessor.judged(outcome, run, notebook)
        float_path, int8_path, feed = folder / "float.onnx", folder / "int8.onnx", _one_row(job)
        if size is not None:
            export_float(job.reference, job.captured.signature.feed(job.example), float_path)
            outcome = replace(outcome, float_bytes=stored_size(float_path))
        if outcome.is_for_a_runtime:
            int8 = assessor.int8(outcome, float_path, int8_path, notebook)
            del job, assessor
            gc.collect()
            peers = {"float": float_path} | ({"int8": int8_path} if int8 else {})
            latency = measuring.time_files(drafts.main, peers, feed)
            int8 = int8 and replace(int8, latency_ms=latency.pop("int8"))
            outcome = replace(outcome, int8=int8, latency_ms=latency)
        notes = *notebook.notes, *map(notebook.spell, notes)
        outcome = replace(outcome, notes=notes, notes_shown=len(notebook.notes))
        notebook.progress("Measuring", 1)
        return drafts.publish_with_report(outcome, histograms, changed)


def _given_options(sources: Sources, choices: Choices, tuning: TuningOptions) -> frozenset[str]:
    options = {
        "data": sources.data.get("--data"),
        "scheme": choices.scheme,
        "recipe": choices.recipe,
        "max_drop": tuning.max_drop,
        "max_size": tuning.max_size,
        "plain_rounding": tuning.plain_rounding or None,
    }
    return frozenset(name for name, value in options.items() if value is not None)


@contextlib.contextmanager
def _claimed(outputs: OutputFiles, sources: Iterable[Path]) -> Iterator[OutputFiles]:
    """The first process locks the files, and all stop if it cannot."""
    refusal = None
    outputs.check(sources)
    with contextlib.ExitStack() as held:
        try:
            if distributed.rank() == 0:
                held.enter_context(outputs.locked())
        except InputError as error:
            refusal = str(error)
        if refusal := distributed.from_first(refusal):
            raise InputError(refusal)
        yield outputs


@contextlib.contextmanager
def _resumable(outputs: OutputFiles, tuning: TuningOptions, listener: Listener) -> Iterator[Store]:
    """The run's saved state, which stays until its last file is written."""
    store, is_owner = Store(outputs.state), not (tuning.plain_rounding or distributed.rank())
    try:
        yield store
    except BaseException as error:
        if is_owner:
            store.remove(keep_work=not isinstance(error, BudgetMissed))
            if isinstance(error, KeyboardInterrupt) and outputs.state.exists():
                listener.note("The same command with --resume goes on from here.")
        raise
    store.remove(keep_work=not is_owner)


@contextlib.contextmanager
def _keeping_checkpoint(drafts: Drafts, is_fitted: bool) -> Iterator[None]:
    """A failure after the fit does not cost the fit."""
    try:
        with explaining_full_disk(drafts.outputs.main.parent):
            yield
    except QuantizeError as error:
        if is_fitted or not isinstance(error, InputError):
            with contextlib.suppress(OSError):
                kept = drafts.keep_checkpoint()
                raise type(error)(f"{error} The quantized model is kept as {kept}.") from error
        raise


def _write(fitted: Fitted, job: Job, drafts: Drafts, label: str, listener: Listener) -> Outcome:
    listener.progress("Exporting and validating", 0)
    target = drafts.outputs.target
    validation = write_draft(
        fitted.model, job.example, drafts.main, target, fitted.allowance, drafts.companion
    )
    listener.progress("Exporting and validating", 1)
    outcome = drafts.outcome(fitted.model, validation, label)
    return replace(outcome, losses=tuple(fitted.history.losses), size_curve=fitted.size_curve)


def _run_notes(job: Job, fitted: Fitted, tuning: TuningOptions, target: str) -> list[str]:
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
    if target == "c":
        notes.append("The score is that of the same network as an ONNX file, in onnxruntime.")
    quantization = fitted.model.quantization
    is_float = all(config.activations == FLOAT for config in quantization.plan.values())
    if is_float and target != "qonnx":
        shapes = (site.shape for site in quantization.capture.sites.values())
        suits_int6 = any(tuple(shape[2:]) == (3, 3) and shape[1] >= 32 for shape in shapes)
        int6 = ", or int6 for 3x3 convolutions" if suits_int6 and target == "portable" else ""
        notes.append(f"For speed, convert with --activations int8{int6}.")
    return notes


def _one_row(job: Job) -> Feed:
    feed = job.captured.signature.feed(job.example)
    return with_rows(feed, job.captured.batch_axes, 1)
