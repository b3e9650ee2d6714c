"""Speed, load time and memory of ONNX files in onnxruntime-web in Chromium, as Markdown.

python -m benchmarks.browser.speed FILE... --int8 FILE... --input-shape 1,3,224,224

All files must hold the same network. It wants a quiet machine.
"""

import argparse
import statistics
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.browser import chromium
from benchmarks.speed import print_table, processor
from quantize_tool.runtime.bench_inputs import Feed, choose_shapes, make_feed
from quantize_tool.runtime.reader import load_onnx
from quantize_tool.runtime.session import create_session
from quantize_tool.support.shapes import parse_sizes

#: Chromium compiles a function well only once it has run for a while.
WARM_UP_SHARE = 0.25


def made_up_feed(file: Path, shape: tuple[int, ...]) -> Feed:
    model = load_onnx(file)
    return make_feed(model, choose_shapes(model, file.name, shape[0], {}, shape))


def in_new_browser(feeds: dict[Path, Feed], seconds: float) -> dict[str, Any]:
    addresses = {f"{number}.onnx": file for number, file in enumerate(feeds)}
    files = [
        {
            "address": address,
            "inputs": {
                name: {"type": x.dtype.name, "shape": x.shape, "values": x.ravel().tolist()}
                for name, x in feeds[file].items()
            },
        }
        for address, file in addresses.items()
    ]
    site = addresses | {"dist": chromium.package("onnxruntime-web") / "dist"}
    module = Path(__file__).with_suffix(".mjs")
    return chromium.run_module(module, {"files": files, "seconds": seconds}, site)


def cosine_with_python(file: Path, feed: Feed, output: list[float]) -> float:
    expected = create_session(file, threads=1, kernels=False).run(None, feed)[0].ravel()
    return float(expected @ output / np.linalg.norm(expected) / np.linalg.norm(output))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--int8", type=Path, nargs="+", required=True, help="the fastest counts")
    parser.add_argument("--input-shape", type=parse_sizes, required=True)
    parser.add_argument("--seconds", type=float, default=20, help="for the runs of all files")
    parser.add_argument("--loads", type=int, default=3, help="new browsers for each file")
    arguments = parser.parse_args()
    feeds = {f: made_up_feed(f, arguments.input_shape) for f in arguments.int8 + arguments.files}

    together = in_new_browser(feeds, arguments.seconds)
    results = dict(zip(feeds, together["results"], strict=True))
    run_ms = {
        file: statistics.median(found["times"][int(len(found["times"]) * WARM_UP_SHARE) :])
        for file, found in results.items()
    }
    int8_ms = min(run_ms[file] for file in arguments.int8)

    def row(file: Path) -> list[str]:
        alone = [
            in_new_browser({file: feeds[file]}, 0)["results"][0] for _ in range(arguments.loads)
        ]
        return [
            file.name,
            f"{file.stat().st_size / 1e6:.1f}",
            f"{run_ms[file]:.1f}",
            f"{int8_ms / run_ms[file]:.2f}x",
            f"{statistics.median(each['load'] for each in alone):.0f}",
            f"{max(each['memory'] for each in alone) / 1e6:.0f}",
            f"{cosine_with_python(file, feeds[file], results[file]['output']):.4f}",
        ]

    browser = subprocess.run([chromium.program(), "--version"], capture_output=True, text=True)
    print(f"{processor()}, {browser.stdout.strip()}, onnxruntime-web {together['version']}.")
    header = ["File", "MB", "Run, ms", "Speed against int8", "Load, ms", "Memory, MB"]
    print_table([*header, "Cosine with Python"], map(row, feeds))


if __name__ == "__main__":
    main()
