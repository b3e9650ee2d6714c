"""Run the command as a user would, and keep each result so that a run can be continued."""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Result = dict[str, Any]


def _cpu_seconds() -> float:
    usage = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(part.ru_utime + part.ru_stime for part in usage)


def remembered(folder: Path, name: str, measure: Callable[[], Result]) -> Result:
    path = folder / f"{name}.json"
    if not path.exists():
        cpu, wall = _cpu_seconds(), time.monotonic()
        result = measure()
        result |= {"cpu_seconds": _cpu_seconds() - cpu, "wall_seconds": time.monotonic() - wall}
        path.write_text(json.dumps(result, indent=1))
    found: Result = json.loads(path.read_text())
    return found


def convert(folder: Path, name: str, flags: Sequence[object]) -> Result:
    def measure() -> Result:
        line = ["convert", *map(str, flags), "--json", "-o", str(folder / f"{name}.onnx")]
        command = [sys.executable, "-m", "quantize_tool", *line]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        result: Result = json.loads(output)
        return result | {"peak_bytes": 1024 * usage.ru_maxrss}

    return remembered(folder, name, measure)


def parse_command(description: str | None) -> argparse.Namespace:
    """DATA RESULTS [CASE...]"""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("cases", nargs="*")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    return options


def points(result: Result) -> float:
    return float(result["quality"]["quantized"] - result["quality"]["float_model"])


def spread(values: Sequence[float]) -> str:
    mean = f"{sum(values) / len(values):+.2f}"
    return mean if len(values) == 1 else f"{mean} ({min(values):+.2f} to {max(values):+.2f})"


def cost_cells(result: Result) -> tuple[str, str]:
    times = f"{result['wall_seconds']:.0f} s, {result['cpu_seconds']:.0f} s of CPU"
    return times, f"{result['peak_bytes'] / 1e9:.1f} GB"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
