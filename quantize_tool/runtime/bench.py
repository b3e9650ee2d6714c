"""Latency, memory, load time and a profile of ONNX files, with and without the kernel library."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantize_tool.runtime.bench_inputs import Feed, choose_shapes, make_feed
from quantize_tool.runtime.bench_loading import measure_loading
from quantize_tool.runtime.bench_profile import profile
from quantize_tool.runtime.int8_peer import write_int8
from quantize_tool.runtime.layer_table import layer_table
from quantize_tool.runtime.low_memory import can_fold
from quantize_tool.runtime.reader import (
    layer_nodes,
    load_onnx,
    read_metadata,
    stored_size,
    uses_kernels,
)
from quantize_tool.runtime.session import create_session
from quantize_tool.runtime.timing import median_times
from quantize_tool.support.errors import InputError, QuantizeError, first_line
from quantize_tool.support.files import scratch_folder
from quantize_tool.support.options import Option


@dataclass(frozen=True)
class Measurement:
    """One file, with or without the kernel library."""

    file: str
    kernels: bool
    file_bytes: int
    input_shapes: dict[str, list[int]]
    latency_seconds: float
    load_seconds: float
    #: What the session adds to a process after a run, and at its peak. None except on Linux.
    memory_bytes: int | None
    peak_memory_bytes: int | None
    #: By layer name; other steps are summed by operator, as `(Softmax)`.
    layer_seconds: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    """The files that were timed in one run."""

    results: list[Measurement]
    #: The network as onnxruntime's own tools quantize it, or else the reason why there is none.
    int8: Measurement | str


@dataclass(frozen=True)
class _Case:
    path: Path
    kernels: bool
    feed: Feed


def measure(
    paths: Sequence[Path],
    threads: int = 1,
    batch: int = 1,
    input_shape: Sequence[int] | None = None,
    seconds: float = 1.0,
    int8: bool = True,
) -> Comparison:
    """Each file without the library, then with it if that is built and the file has a use for it.

    All are timed in alternation, for about `seconds` each.
    """
    if batch < 1:
        raise InputError(f"The batch size must be 1 or more, not {batch}.")
    cases = _cases(paths, batch, input_shape)
    calls = [partial(_checked_session(case, threads).run, None, case.feed) for case in cases]
    with scratch_folder() as folder:
        try:
            if not int8:
                raise QuantizeError("It was not asked for.")
            peer, title = _int8_case(cases, folder / "int8.onnx")
            calls.append(partial(_checked_session(peer, threads).run, None, peer.feed))
        except QuantizeError as error:
            peer, title = None, str(error)
        latencies = median_times(calls, seconds * len(calls), threads)
        del calls
        results = [
            _measurement(case, latency, threads, seconds / 4)
            for case, latency in zip(cases, latencies, strict=False)
        ]
        if peer is None:
            return Comparison(results, title)
        return Comparison(
            results, replace(_measurement(peer, latencies[-1], threads, 0), file=title)
        )


def _int8_case(cases: Sequence[_Case], path: Path) -> tuple[_Case, str]:
    """From the first float file, or else the first portable one. Also a title for the result."""
    sources: dict[bool, _Case] = {}
    for case in cases:
        model = load_onnx(case.path)
        is_quantized = bool(layer_table(model)) or any(
            "quant" in node.op_type.lower() for node in model.graph.node
        )
        # Only a body of default operators folds to the float layer that int8 is made from.
        is_plain = all(node.domain != "com.microsoft" for f in model.functions for node in f.node)
        if not layer_nodes(model) and not is_quantized:
            sources.setdefault(True, case)
        elif layer_nodes(model) and is_plain and can_fold(model):
            sources.setdefault(False, case)
    if not sources:
        raise QuantizeError("Give the float file too, for it to be made from.")
    source = sources[max(sources)]
    form = write_int8(source.path, path, [source.feed])
    return _Case(
        path, False, source.feed
    ), f"onnxruntime's int8 ({'dynamic' if form == 'dynamic' else 'static'})"


def _cases(paths: Sequence[Path], batch: int, input_shape: Sequence[int] | None) -> list[_Case]:
    # A float file from another exporter borrows the example's sizes from the quantized one.
    known: dict[str, list[int]] = {}
    for path in paths:
        known = read_metadata(load_onnx(path)).get("example_shapes", {}) | known
    cases = []
    for path in paths:
        model = load_onnx(path)
        examples = known | read_metadata(model).get("example_shapes", {})
        feed = make_feed(model, choose_shapes(model, str(path), batch, examples, input_shape))
        cases.append(_Case(path, False, feed))
        if uses_kernels(model):
            cases.append(_Case(path, True, feed))
    return cases


def _checked_session(case: _Case, threads: int) -> Any:
    session = create_session(case.path, threads=threads, kernels=case.kernels)
    try:
        session.run(None, case.feed)
    except Exception as error:  # onnxruntime's errors share no base class
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in case.feed.items())
        raise InputError(
            f"{case.path} does not run on {shapes} ({first_line(error)}). Give sizes that it "
            f"takes with {Option('batch')} and {Option('input_shape')}."
        ) from error
    return session


def _measurement(case: _Case, latency: float, threads: int, seconds: float) -> Measurement:
    with scratch_folder() as folder:
        np.savez(feed_file := folder / "feed.npz", *case.feed.values())
        loading = measure_loading(case.path, feed_file, threads, case.kernels)
    return Measurement(
        str(case.path),
        case.kernels,
        stored_size(case.path),
        {name: list(x.shape) for name, x in case.feed.items()},
        latency,
        *loading,
        profile(case.path, case.feed, threads, case.kernels, seconds),
    )
