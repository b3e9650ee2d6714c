"""A job's files, from the claim on their names to the validated draft."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from quantize_tool import inputs
from quantize_tool.decoding.transcribing import Transcribing
from quantize_tool.decoding.translating import Translating
from quantize_tool.graph.plan import recipe_of
from quantize_tool.hub.folder import PretrainedFolder, check_request
from quantize_tool.hub.generating.files import GeneratingFiles
from quantize_tool.job.fitting import Fitted
from quantize_tool.job.job import Job
from quantize_tool.job.request import Request
from quantize_tool.outputs.drafts import Drafts, drafting
from quantize_tool.outputs.exporting import write_draft
from quantize_tool.outputs.output_files import OutputFiles
from quantize_tool.report.outcome import Outcome
from quantize_tool.run import distributed
from quantize_tool.run.run import Run
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.support.errors import InputError, QuantizeError, ValidationError
from quantize_tool.support.files import explaining_full_disk

_STAGE = "Exporting and validating"
_NOT_DECODED = "No text is decoded for the score."


@contextlib.contextmanager
def claimed_outputs(
    request: Request, loaded: inputs.LoadedModel, recipe: Recipe, run: Run
) -> Iterator[OutputFiles]:
    """Check and lock the job's files. The first process locks them, and all stop if it cannot."""
    if request.output is None:
        label = _scheme_label(request, recipe)
        outputs = OutputFiles.beside(loaded.folder, loaded.stem, label, request.target)
    else:
        outputs = OutputFiles.named(request.output, request.target)
    outputs.check([*loaded.files, *filter(None, [request.choices.recipe_file])])
    if request.save_pretrained:
        check_request(request.save_pretrained, loaded, request.target, outputs.paths)
    refusal = None
    with contextlib.ExitStack() as held:
        try:
            if run.is_first_process:
                held.enter_context(outputs.locked())
        except InputError as error:
            refusal = str(error)
        if refusal := distributed.from_first(refusal):
            raise InputError(refusal)
        yield outputs


def with_client_files(job: Job, request: Request, run: Run) -> Job:
    """The job with the folder that was asked for, and with the files that decoding needs."""
    job = replace(job, arithmetic=request.target.arithmetic)
    if path := request.save_pretrained:
        notify = run.listener.note
        folder = PretrainedFolder.prepare(path, job.loaded, job.captured, job.metadata, notify)
        return replace(job, folder=folder, generating=folder.generating)
    if not isinstance(job.writer, Translating | Transcribing):
        return job
    try:
        if not request.target.is_for_a_runtime:
            raise InputError(f"The {request.target.name} target has no cache.")
        return replace(job, generating=GeneratingFiles.of(job.loaded))
    except InputError as error:
        run.listener.note(f"{_NOT_DECODED} {error}")
        return replace(job, writer=None)


@contextlib.contextmanager
def drafts_with_checkpoint(
    fitted: Fitted, recipe: Recipe, outputs: OutputFiles
) -> Iterator[Drafts]:
    """Drafts with the checkpoint and the recipe. If the block fails, the checkpoint is kept."""
    is_fitted = bool(fitted.model.quantization.calibrated)
    with drafting(outputs) as drafts:
        drafts.add_checkpoint(fitted.model)
        drafts.add_text("recipe", recipe_of(fitted.model.quantization.plan, recipe).as_toml())
        del fitted
        try:
            with explaining_full_disk():
                yield drafts
        except QuantizeError as error:
            if is_fitted or not isinstance(error, InputError):
                with contextlib.suppress(OSError):
                    kept = drafts.keep_checkpoint()
                    raise type(error)(f"{error} The quantized model is kept as {kept}.") from error
            raise


def write_and_validate(
    fitted: Fitted, job: Job, request: Request, recipe: Recipe, drafts: Drafts, run: Run
) -> Outcome:
    run.listener.progress(_STAGE, 0)
    with explaining_full_disk(drafts.outputs.main.parent):
        generating, allowance = job.generating, fitted.allowance
        if job.shipped:
            validation = job.shipped.write_drafts(fitted.model, drafts, allowance)
        elif generating:
            try:
                generating.write_drafts(fitted.model, drafts, None)
            except (InputError, ValidationError) as error:  # The user has not asked for these.
                run.listener.note(f"{_NOT_DECODED} {error}")
                job.generating = job.writer = None
        if not (generating and generating.is_one_file):
            draft = drafts.main_draft(allowance, job.translator)
            validation = write_draft(fitted.model, job.example, request.target, draft)
    run.listener.progress(_STAGE, 1)
    outcome = drafts.outcome(fitted.model, validation, _scheme_label(request, recipe))
    if job.folder:
        outcome = job.folder.added_to(drafts, outcome, fitted.model, run.listener)
    return replace(outcome, losses=tuple(fitted.history.losses), size_curve=fitted.size_curve)


def _scheme_label(request: Request, recipe: Recipe) -> str:
    return "mixed" if request.is_open_search else recipe.scheme.partition(":")[0]
