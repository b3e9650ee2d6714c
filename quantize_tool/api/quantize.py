"""`quantize`: the whole job in one call. The `convert` command is flags and printing on top."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantize_tool.assessment.assessor import Assessor
from quantize_tool.formats.archives import StrPath
from quantize_tool.inputs import Split
from quantize_tool.job import arguments
from quantize_tool.job.choices import Choices
from quantize_tool.job.fitting import first_plan, fit
from quantize_tool.job.opening import load_with_recipe, open_job
from quantize_tool.job.preflight import check_job
from quantize_tool.job.publishing import (
    claimed_outputs,
    drafts_with_checkpoint,
    with_client_files,
    write_and_validate,
)
from quantize_tool.job.request import Request
from quantize_tool.job.sources import Sources
from quantize_tool.job.user_functions import Function, user_decoder, user_loss, user_metric
from quantize_tool.report.display import Display
from quantize_tool.report.distributions import distributions
from quantize_tool.report.outcome import Outcome
from quantize_tool.run import distributed
from quantize_tool.run.run import Run
from quantize_tool.schemes.presets import Scheme
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.support.errors import explaining_memory
from quantize_tool.support.files import explaining_full_disk
from quantize_tool.support.listener import Listener, RecordingListener
from quantize_tool.support.max_size import MaxSize
from quantize_tool.support.options import spelled_by
from quantize_tool.targets.registry import find_target
from quantize_tool.training.settings import Settings


@torch.inference_mode(False)
def quantize(
    source: nn.Module | StrPath | None = None,
    data: Any = None,
    scheme: str | Scheme | None = None,
    *,
    val_data: Any = None,
    eval_data: Any = None,
    output: StrPath | None = None,
    max_size: str | int | None = None,
    max_drop: float | None = None,
    task: str | None = None,
    metric: Function | str | None = None,
    loss: Function | str | None = None,
    decode: Callable[[Any, tuple[int, int]], Any] | str | None = None,
    activations: str | None = None,
    keep: str | Sequence[str] | None = None,
    quantize_all: bool = False,
    recipe: Recipe | StrPath | None = None,
    model: nn.Module | StrPath | None = None,
    model_arg: str | Sequence[str] | Mapping[str, Any] | None = None,
    weights_key: str | None = None,
    trust: bool = False,
    input_shape: arguments.Shape | Sequence[arguments.Shape] | None = None,
    example_inputs: Any = None,
    resize: arguments.Numbers | None = None,
    mean: arguments.Numbers | None = None,
    std: arguments.Numbers | None = None,
    channel_order: str | None = None,
    sample_rate: int | None = None,
    classes: StrPath | Sequence[str] | None = None,
    max_length: int | None = None,
    label_column: str | int | Sequence[str | int] | None = None,
    text_column: str | int | Sequence[str | int] | None = None,
    target_column: str | int | None = None,
    prompt: str | None = None,
    epochs: int | None = None,
    plain_rounding: bool = False,
    lr: float | None = None,
    batch_size: int | None = None,
    accumulate: int = 1,
    time_limit: str | float | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    precision: str = "auto",
    resume: bool = False,
    target: str = "portable",
    packing: str | None = None,
    save_pretrained: StrPath | None = None,
    listener: Listener | None = None,
    return_model: bool = True,
) -> Outcome | None:
    """Quantize a float model, fit it to data, write a validated ONNX file, and score that file.

    Each flag of `quantize-tool convert` is a keyword of the same name, and takes the flag's text
    as well as the Python value.

    Args:
        source: The float model, which is not changed: a module, a file, a Hugging Face folder,
            or timm:NAME, torchvision:NAME or hf:NAME.
        data: Rows to fit on, with or without labels: a tensor, a tuple or dict of tensors, a
            Dataset, a DataLoader, or any path that the command takes. Without it, inputs are
            synthesised.
        scheme: ttq (the default), twn, bitnet, tnn, binary, xnor, ternary2, int4, int8 or a Scheme.
        val_data: Rows on which to choose the best state. By default some of `data` is held out.
        eval_data: Rows for the final score alone.
        output: The .onnx or .c file; the other files go beside it. By default beside the model's
            file, or in the current folder.
        max_size: The largest file, such as "3MB", "16x" smaller than float, or a number of bytes.
        max_drop: Find the smallest model within this much of float, in the measure's unit.
        task: classes, multilabel, segmentation, detection, regression, embedding, ranking, tagging,
            question-answering, language-model, translation or transcription. By default it is
            guessed.
        metric: `metric(outputs, labels)`, a mean over the rows with higher being better, in place
            of the task's measure. A function, or FILE.py:NAME.
        loss: `loss(outputs, labels)`, in place of the task's loss on labels.
        decode: `decode(outputs, (height, width))`, which gives each image's boxes, scores and
            labels after suppression, for a detector that has no processor of its own.
        activations: auto, float, int8, int6, ternary, binary, step or topk:K. By default auto with
            `max_size` or `max_drop`, which chooses for each layer, and else the scheme's.
        keep: Layers to keep at 8 bits (`"GLOB"`), or at another width (`"GLOB=float"`).
        quantize_all: Apply the scheme to the first and last layers too.
        recipe: Choices for single layers, or their TOML file.
        model: The architecture for a state dict, such as FILE.py:NAME. Without `source`, the
            float model itself.
        model_arg: The architecture's constructor arguments.
        weights_key: Which set of weights to take from a checkpoint, such as state_dict_ema.
        trust: Allow a file to run code while it loads.
        input_shape: The input's shape with the batch, or one for each input. By default it comes
            from the data or the model.
        example_inputs: A tuple or dict of forward's arguments, where a shape does not say enough.
        resize: The height and width of images.
        mean: Subtracted from pixels in 0..1.
        std: Pixels are then divided by it.
        channel_order: rgb or bgr, the order in which the model takes colours.
        sample_rate: The rate that the model takes, to which recordings are resampled.
        classes: The names of the classes in the order of the model's outputs, or a file of them.
            By default they come from the model's config, or else are in alphabetical order.
        max_length: The most tokens of a text. By default fitting reads the first 128, and
            scoring all that the model takes.
        label_column: A table's labels: names, numbers from 1, or "none".
        text_column: A table's text, or the two texts of a pair.
        target_column: A table's targets, where they are text or files.
        prompt: Goes before each text that does not start with it, such as T5's "summarize: ".
        epochs: 0 takes no gradient steps. By default it follows from the number of rows.
        plain_rounding: Only round the weights, with no fitting.
        lr: The peak learning rate.
        batch_size: The rows of a batch. A DataLoader brings its own.
        accumulate: The number of batches for each optimiser step.
        time_limit: Seconds, or a text such as "10m", into which the run is fitted.
        seed: Makes a run on the CPU repeatable.
        device: auto, cpu, cuda or mps.
        precision: auto, fp32, or bf16 or fp16 for autocast.
        resume: Go on from the state that an interrupted run left beside `output`.
        target: The kind of file, as for `export`.
        packing: coded or fixed. With `max_size` or `max_drop` the default is coded, a fit for bits,
            and fixed chooses a width for each layer. A scheme is by default stored at its width.
        save_pretrained: A folder to write a Hugging Face model to, for transformers.js and Optimum.
        listener: Receives notes and progress. By default they go to standard error, and
            `Listener()` silences them.
        return_model: False frees the model before the file is measured, which lowers the peak
            of memory.

    Returns:
        The `model`, its `quality`, the `verdict` and the `files`. Under torchrun, only the first
        process writes files, and the others get None.

    Example:
        >>> result = qt.quantize(model, x[:400], "int8", eval_data=x[400:], epochs=0)
        >>> result.verdict, result.files["onnx"]
        ('close', 'model.int8.onnx')
    """
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        listener = listener or stack.enter_context(Display().shown())
        recorder = RecordingListener(listener)
        for context in (spelled_by(listener.spell), explaining_memory(), explaining_full_disk()):
            stack.enter_context(context)
        deadline = started + arguments.seconds(time_limit)
        source, model = (model, None) if source is None else (source, model)
        sources = Sources(
            model=arguments.path_or_value(source),
            definition=arguments.path_or_value(model),
            model_arguments=arguments.model_arguments(model_arg),
            trust=trust,
            input_shapes=arguments.shapes(input_shape),
            data={
                Split.TRAINING: arguments.path_or_value(data),
                Split.VALIDATION: arguments.path_or_value(val_data),
                Split.EVALUATION: arguments.path_or_value(eval_data),
            },
            resize=arguments.numbers("resize", resize, int),
            mean=arguments.numbers("mean", mean, float),
            std=arguments.numbers("std", std, float),
            max_length=max_length,
            label_column=arguments.columns(label_column),
            text_column=arguments.columns(text_column),
            target_column=arguments.columns(target_column),
            prompt=prompt,
            batch_size=batch_size or getattr(data, "batch_size", None),
            task=task,
            weights_key=weights_key,
            example_inputs=example_inputs,
            has_own_labels=metric is not None or loss is not None,
            classes=classes,
            channel_order=channel_order,
            sample_rate=sample_rate,
            decoder=user_decoder(decode, recorder),
        )
        kept = (keep,) if isinstance(keep, str) else tuple(keep or ())
        settings = Settings(
            epochs=epochs,
            learning_rate=lr,
            batch_size=sources.batch_size,
            seed=seed,
            precision=precision,
            accumulate=accumulate,
            loss=user_loss(loss, recorder),
            metric=user_metric(metric, recorder),
        )
        size = f"{max_size}B" if isinstance(max_size, int) else max_size
        request = Request(
            sources,
            Choices(scheme, activations, kept, quantize_all, recipe),
            settings,
            distributed.choose_device(str(device)),
            plain_rounding=plain_rounding,
            max_drop=max_drop,
            max_size=None if size is None else MaxSize.parse(size),
            resume=resume,
            output=None if output is None else Path(output),
            target=find_target(target),
            packing=packing,
            save_pretrained=None if save_pretrained is None else Path(save_pretrained),
        )
        return _run_job(request, Run(recorder, deadline=deadline), recorder.notes, return_model)


def _run_job(request: Request, run: Run, notes: list[str], return_model: bool) -> Outcome | None:
    """load → capture → plan → measure, fit and tune → write and validate → score → publish.

    `notes` grows with what the listener is told.
    """
    with contextlib.ExitStack() as held:
        with distributed.process_group(request.device):
            loaded, recipe = load_with_recipe(
                request.sources, request.starting_choices, run.listener
            )
            outputs = held.enter_context(claimed_outputs(request, loaded, recipe, run))
            job = open_job(
                request.sources, loaded, run.listener, not request.plain_rounding, run.deadline
            )
            outputs.check(job.files)
            job = with_client_files(job, request, run)
            plan = first_plan(job, recipe, request, run)
            check_job(job, request.settings, run.listener)
            if not request.plain_rounding:
                run = held.enter_context(run.saving_state(outputs.state))
            fitted = fit(job, plan, recipe, request, run)
            if not run.is_first_process:
                return None
        drafts = held.enter_context(drafts_with_checkpoint(fitted, recipe, outputs))
        outcome = write_and_validate(fitted, job, request, recipe, drafts, run)
        histograms, model = distributions(fitted.model), fitted.model if return_model else None
        assessor = Assessor(job, fitted, request, run, drafts, outcome)
        del loaded, job, fitted  # Scoring a big model needs their memory.
        outcome, changed_rows = assessor.assess()
        outcome = replace(
            outcome, model=model, notes=(*notes, *outcome.notes), notes_shown=len(notes)
        )
        return drafts.publish_with_report(outcome, histograms, changed_rows)
