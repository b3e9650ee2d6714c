"""Each architecture against float, with the activations that `auto` takes where they cost no error.

python -m benchmarks.zoo.speed FOLDER [GLOB...]   # exits with 1 if a file is slower than float
"""

import argparse
import statistics
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import torch

import quantize_tool as qt
from benchmarks.slowdowns import run_of, turn
from benchmarks.speed import processor
from benchmarks.zoo.__main__ import print_header, print_row
from benchmarks.zoo.architectures import ARCHITECTURES, Architecture
from benchmarks.zoo.trial import enliven
from quantize_tool.api.exporting import export_quietly
from quantize_tool.capture.capture import capture
from quantize_tool.graph.conversion import build
from quantize_tool.graph.model import float_view
from quantize_tool.graph.plan import make_plan
from quantize_tool.outputs.exporting import export_float
from quantize_tool.runtime.library import library_path
from quantize_tool.search.activations import Activations
from quantize_tool.search.layer_time import time_saved

_TURNS = 15
#: Two runs of one file differ by about this much.
_NOISE = 0.97


def write_files(architecture: Architecture, exact: Path, ours: Path) -> None:
    torch.manual_seed(0)
    model = architecture.build()
    enliven(model, architecture.example(model, 16))
    captured, state = capture(model, example := architecture.example(model, 4))
    reference, feed = float_view(captured, state), captured.interface.signature.feed(example)
    if not exact.exists():
        export_float(reference, feed, exact)
    saved = time_saved(reference, ("int8", "int6"))
    fastest = Activations({name: max(times, key=times.get) for name, times in saved.items()})
    plan = fastest.given_to(make_plan(captured, qt.Recipe("twn", quantize_all=True)))
    export_quietly(build(captured, state, plan, feed), example, ours, "portable")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the files")
    parser.add_argument("only", nargs="*", default=["*"], help="globs on LIBRARY-NAME")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"{processor()}; CPU time of one row on one thread.")
    print_header("Float, ms", "Without the library", "With it")
    slowest = 1.0
    for architecture in ARCHITECTURES:
        if not any(fnmatchcase(architecture.key, glob) for glob in options.only):
            continue
        exact, ours = (options.folder / f"{architecture.key}.{k}.onnx" for k in ("float", "auto"))
        if not ours.exists():
            write_files(architecture, exact, ours)
        runs = run_of(exact, None), run_of(ours, None), run_of(ours, library_path())
        turns = [[turn(run) for run in runs] for _ in range(_TURNS)]
        plain, kernels = (statistics.median(t[0] / t[place] for t in turns) for place in (1, 2))
        milliseconds = 1e3 * statistics.median(t[0] for t in turns)
        print_row(architecture, f"{milliseconds:.2f}", f"{plain:.2f}x", f"{kernels:.2f}x")
        slowest = min(slowest, plain)
    return int(slowest < _NOISE)


if __name__ == "__main__":
    sys.exit(main())
