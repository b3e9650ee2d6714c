"""The `export` and `validate` commands, which start from a checkpoint."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantize_tool.cli import options
from quantize_tool.cli.printing import print_json, print_view
from quantize_tool.support.plain_text import escaped


def export(
    checkpoint: Annotated[Path, Argument(help="The .safetensors file that convert wrote.")],
    definition: options.Definition = None,
    model_arguments: options.ModelArguments = None,
    trust: options.Trust = False,
    target: options.TargetName = "portable",
    packing: options.Packing = None,
    save_pretrained: options.SavePretrained = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Write a validated ONNX file or C source from a checkpoint."""
    from quantize_tool.api.reopening import export_job
    from quantize_tool.cli.display import working
    from quantize_tool.job.sources import Sources
    from quantize_tool.report.outcome import outcome_view

    sources = Sources(str(checkpoint), definition, model_arguments or (), trust)
    with working() as display:
        outcome = export_job(sources, output, target, display, save_pretrained, packing)
    if as_json:
        print_json(outcome.as_json())
    else:
        print_view(outcome_view(outcome))


def validate(
    file: Annotated[Path, Argument(help="An exported .onnx or .c file.")],
    checkpoint: Annotated[Path | None, Option(help="By default the checkpoint beside it.")] = None,
    definition: options.Definition = None,
    model_arguments: options.ModelArguments = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Check an exported file against the checkpoint that it came from."""
    from quantize_tool.api.reopening import validate_job
    from quantize_tool.cli.display import working
    from quantize_tool.job.sources import Sources
    from quantize_tool.report.wording import validation_text

    with working() as display:
        validation = validate_job(
            file, checkpoint, Sources("", definition, model_arguments or (), trust), display
        )
    if as_json:
        print_json(asdict(validation))
    else:
        for note in validation.notes:
            print(f"Note: {escaped(note)}")
        print(f"Validation {escaped(validation_text(validation))}.")
