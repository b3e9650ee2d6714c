"""Whether the kernel library slows any file down, as Markdown. Exits with 1 if it does, by 5%.

python -m benchmarks.slowdowns FILE...                 # against plain onnxruntime
python -m benchmarks.slowdowns FILE... --against LIB   # against another build of the library
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from onnxruntime import InferenceSession

from benchmarks.speed import print_table, processor
from quantize_tool.runtime.bench_inputs import choose_shapes, make_feed
from quantize_tool.runtime.library import library_path
from quantize_tool.runtime.reader import load_onnx, read_metadata
from quantize_tool.runtime.session import PROVIDERS, session_options

_MOST_SLOWDOWN = 1.05
_TURN_SECONDS = 0.02
_LEAST_TURNS = 5


def run_of(path: Path, library: str | None) -> Callable[[], object]:
    """One row of the file's example size, on one thread."""
    model, options = load_onnx(path), session_options(threads=1, kernels=False)
    if library:
        options.register_custom_ops_library(library)
    shapes = choose_shapes(model, path.name, 1, read_metadata(model)["example_shapes"], None)
    return partial(InferenceSession(path, options, PROVIDERS).run, None, make_feed(model, shapes))


def turn(run: Callable[[], object]) -> float:
    """The mean CPU seconds of a few runs, after one that fills the caches."""
    run()
    start, runs = time.thread_time(), 0
    while (taken := time.thread_time() - start) < _TURN_SECONDS:
        run()
        runs += 1
    return taken / runs


def compare(path: Path, other: str | None, seconds: float) -> tuple[float, float]:
    """The other side's seconds, and the median ratio of that to ours over alternating turns."""
    theirs, ours = run_of(path, other), run_of(path, library_path())
    pairs: list[tuple[float, float]] = []
    deadline = time.thread_time() + seconds
    while len(pairs) < _LEAST_TURNS or time.thread_time() < deadline:
        pairs.append((turn(theirs), turn(ours)))
    return statistics.median(a for a, _ in pairs), statistics.median(a / b for a, b in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--against", type=Path, help="a library to compare with, in place of none")
    parser.add_argument("--seconds", type=float, default=1, help="for each file")
    arguments = parser.parse_args()
    other = arguments.against and str(arguments.against.resolve())
    results = {path: compare(path, other, arguments.seconds) for path in arguments.files}
    print(f"{processor()}; CPU time of one row on one thread.")
    print_table(
        ["File", f"{'The other library' if other else 'Plain onnxruntime'}, ms", "Speed-up"],
        (
            [f"{path.parent.name}/{path.stem}", f"{seconds * 1e3:.2f}", f"{ratio:.2f}x"]
            for path, (seconds, ratio) in results.items()
        ),
    )
    return int(any(ratio * _MOST_SLOWDOWN < 1 for _, ratio in results.values()))


if __name__ == "__main__":
    sys.exit(main())
