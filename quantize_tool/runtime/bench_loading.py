"""Load time and memory of one session, measured in a process that holds nothing else."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from quantize_tool.runtime.session import create_session
from quantize_tool.support.errors import QuantizeError

#: Seconds to load, and the bytes that the session adds after a run and at its peak (Linux only).
Loading = tuple[float, int | None, int | None]


def measure_loading(path: Path, feed_file: Path, threads: int, kernels: bool) -> Loading:
    """Load and run the file in a new process. `feed_file` is an .npz of the inputs, in order."""
    request = json.dumps([str(path), str(feed_file), threads, kernels])
    # -P keeps the current folder, which may hold a module named like a library, off the path.
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, request], capture_output=True, text=True
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or "it was stopped; is memory short?"
        raise QuantizeError(f"Loading {path} in a process of its own failed: {cause}")
    return tuple(json.loads(done.stdout))


def _status_bytes(key: str) -> int | None:
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(key)), None)


def _measure_here(path: str, feed_file: str, threads: int, kernels: bool) -> Loading:
    arrays = list(np.load(feed_file).values())
    before, start = _status_bytes("VmRSS"), time.perf_counter()
    session = create_session(path, threads=threads, kernels=kernels)
    seconds = time.perf_counter() - start
    session.run(None, {i.name: x for i, x in zip(session.get_inputs(), arrays, strict=True)})
    held, peak = _status_bytes("VmRSS"), _status_bytes("VmHWM")
    if before is None or held is None or peak is None:
        return seconds, None, None
    return seconds, held - before, max(peak, held) - before


if __name__ == "__main__":
    print(json.dumps(_measure_here(*json.loads(sys.argv[1]))))
