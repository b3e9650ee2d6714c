"""The `convert` command."""

import math
import sys
import time
from typing import Annotated

from typer import Argument, Option

from quantize_tool.cli import options
from quantize_tool.cli.printing import print_json, print_view
from quantize_tool.support.errors import InputError


def convert(
    model: Annotated[
        str,
        Argument(
            help="A model file, a Hugging Face folder, or timm:NAME, torchvision:NAME, hf:NAME."
        ),
    ],
    scheme: options.SchemeName = None,
    activations: options.Activations = None,
    keep: options.Keep = None,
    quantize_all: options.QuantizeAll = False,
    recipe: options.RecipeFile = None,
    definition: options.Definition = None,
    model_arguments: options.ModelArguments = None,
    input_shapes: options.InputShapes = None,
    trust: options.Trust = False,
    data: Annotated[str | None, Option(help="Training data, with or without labels.")] = None,
    val_data: Annotated[
        str | None, Option(help="Data for choosing the best epoch and for --max-drop.")
    ] = None,
    eval_data: Annotated[str | None, Option(help="Data for the final score only.")] = None,
    resize: Annotated[str | None, Option(metavar="H,W", help="The size of images.")] = None,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Subtracted from pixels in 0..1.")
    ] = None,
    std: Annotated[
        str | None, Option(metavar="R,G,B", help="Pixels are then divided by it.")
    ] = None,
    max_length: Annotated[int, Option(min=2, help="The most tokens of a text.")] = 128,
    label_column: Annotated[
        str | None, Option(help="A table's label: a name, a number or none.")
    ] = None,
    text_column: Annotated[str | None, Option(help="A table's text: a name or a number.")] = None,
    epochs: Annotated[
        int | None, Option(min=0, help="0 only calibrates. By default 2, or more on few rows.")
    ] = None,
    plain_rounding: Annotated[
        bool, Option("--plain-rounding", help="Only round: no synthesis, calibration or training.")
    ] = False,
    lr: Annotated[
        float | None, Option(help="The peak learning rate. By default from the weights' size.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="By default 64, or 32 for a large model.")
    ] = None,
    accumulate: Annotated[int, Option(min=1, help="Batches for each optimiser step.")] = 1,
    max_size: Annotated[
        str | None,
        Option(metavar="3MB|16x", help="Find the best model whose whole file is this small."),
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(metavar="POINTS", help="Find the smallest model within this much of float."),
    ] = None,
    time_limit: Annotated[
        str | None, Option(metavar="10m", help="Fit the run into this time.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Makes a run on the CPU repeatable.")] = 0,
    device: Annotated[str, Option(help="auto, cpu, cuda or mps.")] = "auto",
    precision: Annotated[str, Option(help="auto, fp32, or bf16 or fp16 for autocast.")] = "auto",
    resume: Annotated[bool, Option("--resume", help="Continue an interrupted run.")] = False,
    target: options.Target = "portable",
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a float model, fine-tune it, and write a validated ONNX file."""
    deadline = (
        time.monotonic() + options.seconds(time_limit) if time_limit is not None else math.inf
    )
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise InputError(f"--max-drop must be 0 or more points, not {max_drop}.")
    if plain_rounding and (epochs or max_drop is not None):
        raise InputError("--plain-rounding does no tuning. Leave out --epochs and --max-drop.")

    from quantize_tool.api.fitting import TuningOptions
    from quantize_tool.api.loading import Sources
    from quantize_tool.api.quantizing import Choices, convert_job
    from quantize_tool.cli.display import working
    from quantize_tool.report.terminal import outcome_view
    from quantize_tool.training.distributed import choose_device
    from quantize_tool.training.settings import Settings

    sources = Sources(
        model,
        definition,
        model_arguments or (),
        trust,
        input_shapes or (),
        {"--data": data, "--val-data": val_data, "--eval-data": eval_data},
        options.numbers("--resize", resize, int),
        options.numbers("--mean", mean, float),
        options.numbers("--std", std, float),
        max_length,
        label_column,
        text_column,
        batch_size,
    )
    choices = Choices(scheme, activations, tuple(keep or ()), quantize_all, recipe)
    settings = Settings(epochs, lr, batch_size, seed, precision, accumulate, deadline=deadline)
    tuning = TuningOptions(
        settings, choose_device(device), plain_rounding, max_drop, resume, max_size
    )
    try:
        with working() as display:
            outcome = convert_job(sources, choices, tuning, output, target, display)
    except KeyboardInterrupt:
        print("Interrupted. The same command with --resume goes on from here.", file=sys.stderr)
        sys.exit(130)
    if outcome is not None and as_json:
        print_json(outcome.as_json() | {"notes": [*display.notes, *outcome.notes]})
    elif outcome is not None:
        print_view(outcome_view(outcome))
