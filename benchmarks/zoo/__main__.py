"""python -m benchmarks.zoo FOLDER [--only GLOB] [--scheme SCHEME]"""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from benchmarks.zoo import trial
from benchmarks.zoo.architectures import ARCHITECTURES, Architecture


def result_of(architecture: Architecture, folder: Path) -> dict[str, Any]:
    file = folder / f"{architecture.key}.json"
    return json.loads(file.read_text()) if file.exists() else {"error": "It has no result."}


def run_missing(architectures: Sequence[Architecture], folder: Path, scheme: str) -> None:
    """A process for each, so that its peak memory is its own. Forking saves the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([trial.__name__, "quantize_tool.api.exporting", "onnxscript"])
    for architecture in architectures:
        if "error" in result_of(architecture, folder):
            print(architecture.key, file=sys.stderr, flush=True)
            process = context.Process(target=trial.run, args=(architecture, folder, scheme))
            process.start()
            process.join()


def print_header(*columns: str) -> None:
    print("| Library | Architecture |", " | ".join(columns), "|")
    print("| --- | --- |", "---: | " * (len(columns) - 1) + "---: |")


def print_row(architecture: Architecture, *cells: str) -> None:
    print(f"| {architecture.library} | {architecture.name} |", " | ".join(cells), "|", flush=True)


def print_results(results: Sequence[tuple[Architecture, dict[str, Any]]]) -> None:
    print_header("Input", "Parameters", "Ternary", "8-bit", "Smaller", "CPU time", "Peak memory")
    for architecture, result in results:
        parameters = result["parameters"]
        print_row(
            architecture,
            ", ".join(map(str, result["input"])),
            f"{parameters / 1e6:.1f} M",
            f"{result['ternary'] / parameters:.1%}",
            f"{result['int8'] / parameters:.1%}",
            f"{4 * parameters / result['bytes']:.1f}x",
            f"{result['cpu_seconds']:.0f} s",
            f"{result['peak_bytes'] / 1e9:.1f} GB",
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo")
    parser.add_argument("folder", type=Path, help="keeps the files; a rerun skips what passed")
    parser.add_argument("--only", default="*", help="a glob on LIBRARY-NAME")
    parser.add_argument("--scheme", default=trial.SCHEME, help="a ternary scheme")
    options = parser.parse_args()
    chosen = [a for a in ARCHITECTURES if fnmatchcase(a.key, options.only)]
    if not chosen:
        parser.error(f"'{options.only}' matches nothing. Names look like {ARCHITECTURES[0].key}.")
    options.folder.mkdir(parents=True, exist_ok=True)
    run_missing(chosen, options.folder, options.scheme)
    results = [(architecture, result_of(architecture, options.folder)) for architecture in chosen]
    passed = [(architecture, result) for architecture, result in results if "error" not in result]
    print_results(passed)
    for architecture, result in results:
        if "error" in result:
            print(f"{architecture.key} failed. {result['error']}", file=sys.stderr)
    return int(len(passed) < len(results))


if __name__ == "__main__":
    sys.exit(main())
