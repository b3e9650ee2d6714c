"""The `inspect` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from quantize_tool.cli import options
from quantize_tool.cli.printing import print_json, print_view
from quantize_tool.support.plain_text import escaped


def inspect(
    model: Annotated[
        str, Argument(help="A float model as for convert, or an exported .onnx file.")
    ],
    scheme: options.SchemeName = None,
    activations: options.Activations = None,
    keep: options.Keep = None,
    quantize_all: options.QuantizeAll = False,
    recipe: options.RecipeFile = None,
    definition: options.Definition = None,
    model_arguments: options.ModelArguments = None,
    weights_key: options.WeightsKey = None,
    input_shapes: options.InputShapes = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Show the plan and predicted size for a float model, or the layers of an exported file."""
    if model.lower().endswith(".onnx"):
        return _inspect_file(Path(model), as_json)

    from quantize_tool.api.reopening import inspect_job
    from quantize_tool.cli.display import working
    from quantize_tool.job.choices import Choices
    from quantize_tool.job.sources import Sources
    from quantize_tool.report.layers import plan_view

    sources = Sources(
        model, definition, model_arguments or (), trust, input_shapes or (), weights_key=weights_key
    )
    choices = Choices(scheme, activations, tuple(keep or ()), quantize_all, recipe)
    with working() as display:
        summary = inspect_job(sources, choices, display)
    if as_json:
        print_json(asdict(summary))
    else:
        print_view(plan_view(summary))


def _inspect_file(path: Path, as_json: bool) -> None:
    from quantize_tool.report.packed import describe_file
    from quantize_tool.report.tables import table

    found = describe_file(path)
    if as_json:
        return print_json(found)
    rows = [
        (
            layer["name"],
            layer["node"],
            str(layer["shape"]),
            f"{layer['zeros']:.0%}",
            f"{layer['bytes']:,}",
        )
        for layer in found["layers"]
    ]
    print_view(table(("Layer", "Node", "Shape", "Zeros", "Bytes"), rows))
    print(
        escaped("{file_bytes:,} bytes, format {format_version}, target {target}.".format(**found))
    )
