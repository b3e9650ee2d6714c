"""The `convert` command."""

import sys
from typing import Annotated

from typer import Argument, Context, Option

from quantize_tool.cli import options
from quantize_tool.cli.printing import print_json, print_view


def convert(
    context: Context,
    source: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A model file, a Hugging Face folder, or timm:NAME, torchvision:NAME, hf:NAME.",
        ),
    ],
    scheme: options.SchemeName = None,
    activations: options.Activations = None,
    keep: options.Keep = None,
    quantize_all: options.QuantizeAll = False,
    recipe: options.RecipeFile = None,
    model: options.Definition = None,
    model_arg: options.ModelArguments = None,
    weights_key: options.WeightsKey = None,
    input_shape: options.InputShapes = None,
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
    channel_order: Annotated[
        str | None, Option(metavar="RGB|BGR", help="The order in which the model takes colours.")
    ] = None,
    sample_rate: Annotated[
        int | None,
        Option(metavar="HZ", help="The model's rate, to which recordings are resampled."),
    ] = None,
    classes: Annotated[
        str | None,
        Option(metavar="cat,dog|FILE", help="The classes, in the order of the model's outputs."),
    ] = None,
    max_length: Annotated[
        int | None,
        Option(
            min=2, help="The most tokens of a text. By default 128 to fit on, and all to score on."
        ),
    ] = None,
    label_column: Annotated[
        str | None, Option(help="A table's labels: names or numbers with commas between, or none.")
    ] = None,
    text_column: Annotated[
        str | None, Option(help="A table's text: a name or a number, or two for a pair.")
    ] = None,
    target_column: Annotated[
        str | None, Option(help="A table's targets, where they are text or files.")
    ] = None,
    prompt: Annotated[
        str | None, Option(help="Goes before each text, such as T5's 'summarize: '.")
    ] = None,
    task: Annotated[
        str | None,
        Option(
            help="classes, multilabel, segmentation, detection, regression, embedding, ranking, "
            "tagging, question-answering, language-model, translation or transcription. By "
            "default it is guessed."
        ),
    ] = None,
    decode: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="A detector's boxes, from (outputs, input size)."),
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            metavar="FILE.py:NAME", help="Your own score of (outputs, labels); higher is better."
        ),
    ] = None,
    loss: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="Your own loss of (outputs, labels).")
    ] = None,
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
    target: options.TargetName = "portable",
    packing: options.Packing = None,
    save_pretrained: options.SavePretrained = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a float model, fine-tune it, and write a validated ONNX file."""
    from quantize_tool import quantize
    from quantize_tool.cli.display import CommandDisplay, working
    from quantize_tool.report.outcome import outcome_view

    # Each flag is the keyword of the same name.
    defaults = {parameter.name: parameter.default for parameter in context.command.params}
    given = {
        name: value for name, value in context.params.items() if value not in (defaults[name], ())
    }
    keywords = {name: value for name, value in given.items() if name not in ("source", "as_json")}
    try:
        with working(CommandDisplay(source, keywords)) as display:
            outcome = quantize(source, **keywords, listener=display, return_model=False)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    if outcome is not None and as_json:
        print_json(outcome.as_json())
    elif outcome is not None:
        print_view(outcome_view(outcome))
