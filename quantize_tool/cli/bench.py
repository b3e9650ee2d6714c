"""`quantize-tool bench`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from quantize_tool.report.tables import line
from quantize_tool.support.shapes import parse_sizes

if TYPE_CHECKING:
    from quantize_tool.runtime.bench import Measurement


def bench(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="ONNX files to compare.")],
    threads: Annotated[int, typer.Option(help="Threads for each session.")] = 1,
    batch: Annotated[int, typer.Option(help="Rows in each run.")] = 1,
    input_shape: Annotated[
        str | None,
        typer.Option(help="Sizes such as 1,128 in place of the example's; --batch sets the rows."),
    ] = None,
    int8: Annotated[
        bool, typer.Option(help="Also time the network as onnxruntime's own int8.")
    ] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")] = False,
) -> None:
    """Measure latency, memory, load time and each layer, with and without the kernel library."""
    from quantize_tool.runtime.bench import measure
    from quantize_tool.runtime.library import MISSING, find_library

    sizes = parse_sizes(input_shape) if input_shape else None
    found = measure(files, threads, batch, sizes, int8=int8)
    results, peer = found.results, None if isinstance(found.int8, str) else found.int8
    has_library = find_library() is not None
    if as_json:
        facts = {"threads": threads, "batch": batch, "kernel_library": has_library}
        peers = {"int8": asdict(peer) if peer else None}
        print(
            json.dumps(
                facts | {"results": [asdict(result) for result in results]} | peers, indent=2
            )
        )
        return
    console = Console(markup=False, highlight=False)
    for file in dict.fromkeys(result.file for result in results):
        console.print(_profile([result for result in results if result.file == file]))
    console.print(_overview([*results, peer] if peer else results, threads))
    if int8 and peer is None:
        console.print(line(f"There is no row for onnxruntime's int8. {found.int8}"))
    if not has_library:
        console.print(MISSING)


def _table(title: str, label: str, *numbers: str) -> Table:
    columns = (Column(heading, justify="right", no_wrap=True) for heading in numbers)
    return Table(Column(label, overflow="fold"), *columns, title=line(title), title_justify="left")


def _megabytes(size: int | None) -> str:
    return "n/a" if size is None else f"{size / 1e6:.{2 if size < 1e7 else 0}f}"


def _overview(results: Sequence["Measurement"], threads: int) -> Table:
    headings = ("Kernels", "Run\nms", "Speed", "Load\ns", "File\nMB", "Held\nMB", "Peak\nMB")
    table = _table(f"{threads} thread(s); speed is relative to the first row", "File", *headings)
    for result in results:
        table.add_row(
            line(result.file),
            "yes" if result.kernels else "no",
            f"{result.latency_seconds * 1e3:.3f}",
            f"{results[0].latency_seconds / result.latency_seconds:.2f}x",
            f"{result.load_seconds:.2f}",
            *map(_megabytes, (result.file_bytes, result.memory_bytes, result.peak_memory_bytes)),
        )
    return table


def _profile(results: Sequence["Measurement"]) -> Table:
    inputs = ", ".join(f"{name} {shape}" for name, shape in results[0].input_shapes.items())
    headings = ("With kernels, ms" if r.kernels else "Without kernels, ms" for r in results)
    table = _table(f"{results[0].file} on {inputs}", "Layer, or (operator)", *headings)
    for name in dict.fromkeys(name for result in results for name in result.layer_seconds):
        times = (result.layer_seconds.get(name) for result in results)
        table.add_row(line(name), *("" if t is None else f"{t * 1e3:.3f}" for t in times))
    return table
