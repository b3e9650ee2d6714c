"""The `quantize-tool` command: flags and printing. Torch loads only once a command runs."""

import io
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from quantize_tool.cli.bench import bench
from quantize_tool.cli.checkpoints import export, validate
from quantize_tool.cli.convert import convert
from quantize_tool.cli.flags import as_flag
from quantize_tool.cli.generate import generate
from quantize_tool.cli.inspect import inspect
from quantize_tool.support.errors import InputError, QuantizeError
from quantize_tool.support.options import spelled_by
from quantize_tool.support.plain_text import escaped
from quantize_tool.support.signals import stop_signals

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (convert, export, validate, inspect, bench, generate):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("quantize-tool"))
        raise typer.Exit


@app.callback()
def _program(
    context: typer.Context,
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Turn a trained float PyTorch model into a small, fast ternary or binary ONNX file."""
    context.with_resource(spelled_by(as_flag))


def _prepare_streams() -> None:
    """A closed stream takes output in silence, and no file name or symbol is unprintable."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def main() -> None:
    """Exit status: 0 done, 1 the run or a check failed, 2 bad input, 130 interrupted."""
    for number in stop_signals():
        # As an exception, each lets drafts be cleared away like Ctrl-C does.
        signal.signal(number, signal.default_int_handler)
    # torch then asks Linux for huge pages, without which a fifth of a fit is page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    _prepare_streams()
    try:
        app(prog_name="quantize-tool")
    except (QuantizeError, OSError, MemoryError) as error:
        if os.environ.get("QUANTIZE_TOOL_TRACEBACK"):
            raise
        print(f"Error: {escaped(str(error)) or 'out of memory'}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
