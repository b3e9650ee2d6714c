"""The time and memory that files take to load, with and without the kernel library.

python -m benchmarks.loading FILE.onnx...

Each figure is the median of three new processes with one thread. The peak includes one run.
"""

import math
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from quantize_tool.runtime import reader
from quantize_tool.runtime.bench_inputs import choose_shapes, make_feed
from quantize_tool.runtime.bench_loading import measure_loading


def rows(path, folder):
    file = reader.load_onnx(path)
    weights = sum(math.prod(layer.weight_shape) for layer in reader.layers_in(file, path))
    shapes = choose_shapes(file, path.name, 1, reader.read_metadata(file)["example_shapes"], None)
    np.savez(feed := folder / "feed.npz", *make_feed(file, shapes).values())
    for kernels in (False, True)[: 1 + reader.uses_kernels(file)]:
        runs = [measure_loading(path, feed, 1, kernels) for _ in range(3)]
        seconds, held, peak = map(statistics.median, zip(*runs, strict=True))
        yield (
            f"| {path.name} | {'yes' if kernels else 'no'} | {reader.stored_size(path):,} "
            f"| {seconds:.2f} | {peak / weights:.1f} | {held / weights:.1f} |"
        )


if __name__ == "__main__":
    print("| File | Library | Bytes | Load, s | Peak, bytes a weight | Held, bytes a weight |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:]:
            print(*rows(Path(name), Path(scratch)), sep="\n")
