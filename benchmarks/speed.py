"""Speed of exported files against float and onnxruntime's own quantization, as Markdown.

python -m benchmarks.speed build FOLDER   # writes the missing files; needs the hubs extra
python -m benchmarks.speed time FOLDER    # under three minutes; wants a quiet machine
"""

import argparse
import multiprocessing
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
from onnxruntime import InferenceSession

from quantize_tool.runtime.session import create_session, session_options
from quantize_tool.runtime.timing import median_times


@dataclass(frozen=True)
class Case:
    title: str
    schemes: tuple[str, ...]


_CNN_SCHEMES = ("ttq", "ternary-int8", "xnor")
CASES = {
    "linear-128": Case("Linear 768x3072, 128 rows", ("ternary-int8", "xnor")),
    "linear-1": Case("Linear 4096x4096, 1 row", ("ternary-int8",)),
    "resnet18": Case("ResNet-18, batch 1", _CNN_SCHEMES),
    "resnet34": Case("ResNet-34, batch 1", _CNN_SCHEMES),
    "resnet50": Case("ResNet-50, batch 1", _CNN_SCHEMES),
    "mlp": Case("MLP, 10 layers 1024 wide, 100 rows", ("bitnet",)),
    "distilbert": Case("DistilBERT, 128 tokens", ("bitnet",)),
}
RIVALS = {"ort-int8": "ORT int8", "ort-4bit": "ORT 4-bit", "ort-2bit": "ORT 2-bit"}
INSTRUCTION_SETS = {"avx2": "AVX2", "avx512": "AVX-512", "neon": "NEON"}
MEMORY_CASE = "distilbert"


def processor() -> str:
    """On Linux with the family and model, since a virtual machine often hides the full name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    if "model name" not in facts or "cpu family" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def kernel_session(path: Path, threads: int, instruction_set: str) -> InferenceSession:
    options = session_options(threads=threads, kernels=True)
    options.log_severity_level = 4  # Asking for a missing instruction set is no error here.
    with mock.patch.dict(os.environ, QUANTIZE_TOOL_ISA=instruction_set):
        return InferenceSession(path, options, providers=["CPUExecutionProvider"])


def supported_instruction_sets(path: Path) -> list[str]:
    found = []
    for name in INSTRUCTION_SETS:
        try:
            kernel_session(path, 1, name)
            found.append(name)
        except Exception as error:  # onnxruntime's errors have no narrower common base
            if "QUANTIZE_TOOL_ISA" not in str(error):
                raise
    return found


def run_of(session: InferenceSession, folder: Path) -> Callable[[], object]:
    return partial(session.run, None, {session.get_inputs()[0].name: np.load(folder / "input.npy")})


def speed_rows(
    folder: Path,
    threads: int,
    instruction_sets: Sequence[str],
    seconds: float,
) -> Iterable[list[str]]:
    case = CASES[folder.name]
    files = {name: folder / f"{name}.onnx" for name in ("float", *RIVALS)}
    sessions = {
        name: create_session(path, threads=threads) for name, path in files.items() if path.exists()
    }
    for scheme in case.schemes:
        for name in instruction_sets:
            sessions[f"{scheme} {name}"] = kernel_session(folder / f"{scheme}.onnx", threads, name)
    calls = [run_of(session, folder) for session in sessions.values()]
    latency = dict(zip(sessions, median_times(calls, seconds, threads), strict=True))
    speed = {name: f"{latency['float'] / taken:.2f}x" for name, taken in latency.items()}
    for scheme in case.schemes:
        ours = [speed[f"{scheme} {name}"] for name in instruction_sets]
        rivals = [speed.get(name, "") for name in RIVALS]
        yield [case.title, scheme, str(threads), f"{latency['float'] * 1e3:.2f}", *ours, *rivals]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def session_bytes(path: Path, kernels: bool) -> int:
    """What loading a session and running it adds to this process's resident memory."""
    before = resident_bytes()
    run = run_of(create_session(path, threads=1, kernels=kernels), path.parent)
    for _ in range(3):
        run()
    return resident_bytes() - before


def memory_rows(folder: Path) -> Iterable[list[str]]:
    ours = CASES[folder.name].schemes[0]
    files = {"float": "float", **RIVALS, ours: ours}
    jobs = [(folder / f"{name}.onnx", name == ours) for name in files]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_processes:
        sizes = fresh_processes.starmap(session_bytes, jobs, chunksize=1)
    for title, size in zip(files.values(), sizes, strict=True):
        yield [title, f"{size / 1e6:.0f}", f"{size / sizes[0]:.2f}"]


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def report(arguments: argparse.Namespace) -> None:
    folders = [arguments.folder / name for name in arguments.cases]
    first_file = folders[0] / f"{CASES[folders[0].name].schemes[0]}.onnx"
    instruction_sets = supported_instruction_sets(first_file)
    print(f"{processor()}, {os.cpu_count()} logical cores, onnxruntime {onnxruntime.__version__}.")
    print("Speed relative to float, from the median time of `session.run`.")
    ours = [f"Ours, {INSTRUCTION_SETS[name]}" for name in instruction_sets]
    rows = (
        row
        for folder in folders
        for threads in arguments.threads
        for row in speed_rows(folder, threads, instruction_sets, arguments.seconds)
    )
    print_table(["Case", "Scheme", "Threads", "Float, ms", *ours, *RIVALS.values()], rows)
    if MEMORY_CASE in arguments.cases and platform.system() == "Linux":
        header = [CASES[MEMORY_CASE].title, "Session memory, MB", "Share of float"]
        print_table(header, memory_rows(arguments.folder / MEMORY_CASE))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["build", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=7, help="for each case and thread count")
    arguments = parser.parse_args()
    if arguments.step == "time":
        report(arguments)
        return
    from benchmarks import speed_models  # Imports torch, which the timing step must not load.

    for name in arguments.cases:
        speed_models.build(name, list(CASES[name].schemes), arguments.folder / name)


if __name__ == "__main__":
    main()
