"""`quantize-tool bench`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console, RenderableType
from rich.table import Column, Table

from quantize_tool.report.tables import line
from quantize_tool.support.shapes import parse_sizes

if TYPE_CHECKING:
    from quantize_tool.runtime.bench import Measurement
    from quantize_tool.runtime.bench_steps import StepSpeed


def bench(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="ONNX files, or folders of models that generate."),
    ],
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
    from quantize_tool.runtime.bench_steps import generates, measure_steps
    from quantize_tool.runtime.library import MISSING, find_library

    sizes = parse_sizes(input_shape) if input_shape else None
    has_library, console = find_library() is not None, Console(markup=False, highlight=False)
    facts = {"threads": threads, "batch": batch, "kernel_library": has_library}
    if any(map(generates, files)):
        speeds = measure_steps(files, threads, batch, sizes)
        figures: dict[str, object] = {"results": [asdict(speed) for speed in speeds]}
        shown: list[RenderableType] = [_step_speeds(speeds, threads, batch)]
    else:
        found = measure(files, threads, batch, sizes, int8=int8)
        results, peer = found.results, None if isinstance(found.int8, str) else found.int8
        figures = {"results": [asdict(x) for x in results], "int8": asdict(peer) if peer else None}
        names = dict.fromkeys(result.file for result in results)
        shown = [_profile([x for x in results if x.file == name]) for name in names]
        shown.append(_overview([*results, peer] if peer else results, threads))
        if int8 and peer is None:
            shown.append(line(f"There is no row for onnxruntime's int8. {found.int8}"))
    if as_json:
        print(json.dumps(facts | figures, indent=2))
        return
    for part in shown if has_library else [*shown, MISSING]:
        console.print(part)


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


def _step_speeds(speeds: Sequence["StepSpeed"], threads: int, batch: int) -> Table:
    headings = ("Kernels", "Prompt\ntokens", "Prompt\ntokens/s", "Decoding\ntokens/s")
    title = f"{threads} thread(s), {batch} row(s), decoding {speeds[0].decoded_tokens} tokens"
    table = _table(title, "Model", *headings, "Load\ns", "File\nMB")
    for speed in speeds:
        table.add_row(
            line(speed.file),
            "yes" if speed.kernels else "no",
            str(speed.prompt_tokens),
            f"{speed.prompt_tokens_per_second:,.1f}",
            f"{speed.decoding_tokens_per_second:,.1f}",
            f"{speed.load_seconds:.2f}",
            _megabytes(speed.file_bytes),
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
