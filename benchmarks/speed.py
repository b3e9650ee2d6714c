"""Speed of exported files against the int8 of onnxruntime and of OpenVINO, as Markdown.

python -m benchmarks.speed build FOLDER   # writes the missing files; needs the benchmarks extra
python -m benchmarks.speed time FOLDER    # under four minutes; wants a quiet machine
"""

import argparse
import importlib.util
import multiprocessing
import os
import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
from onnxruntime import InferenceSession

from quantize_tool.runtime.session import PROVIDERS, create_session, session_options
from quantize_tool.runtime.timing import median_times

Run = Callable[[], object]


@dataclass(frozen=True)
class Case:
    title: str
    schemes: tuple[str, ...]


CASES = {
    "resnet18": Case("ResNet-18", ("ternary-int6", "int4-int6", "ternary-int8", "xnor", "ttq")),
    "resnet34": Case("ResNet-34", ("ternary-int6", "ternary-int8", "xnor")),
    "resnet50": Case("ResNet-50", ("ternary-int6", "ternary-int8")),
    "mobilenet_v2": Case("MobileNetV2", ("ternary-int8",)),
    "distilbert": Case("DistilBERT, 128 tokens", ("bitnet",)),
    "minilm": Case("MiniLM-L6, 128 tokens", ("bitnet",)),
    "mlp": Case("MLP, 10 layers 1024 wide, 100 rows", ("bitnet",)),
    "linear-1": Case("Linear 4096x4096, 1 row", ("bitnet",)),
}
#: Ours with the processor's best instruction set, and then limited to this one.
LIMITED = "avx2" if platform.machine() == "x86_64" else "neon"
MEMORY_CASES = ("distilbert", "minilm")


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
    with mock.patch.dict(os.environ, QUANTIZE_TOOL_ISA=instruction_set):
        return InferenceSession(path, options, PROVIDERS)


def run_of(session: InferenceSession, folder: Path) -> Run:
    return partial(session.run, None, {session.get_inputs()[0].name: np.load(folder / "input.npy")})


def openvino_run(path: Path, threads: int) -> Run:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return partial(request.infer, [np.load(path.parent / "input.npy")])


def plain_run(path: Path, threads: int, skipped: list[str] | None = None) -> Run:
    options = session_options(threads=threads, kernels=False)
    session = InferenceSession(path, options, PROVIDERS, disabled_optimizers=skipped)
    return run_of(session, path.parent)


def fastest(setups: dict[str, Callable[[int], Run]]) -> tuple[str, Callable[[int], Run]]:
    """The set-up that is fastest on one thread, with its name."""
    times = median_times([setup(1) for setup in setups.values()], 0.5, threads=1)
    return list(setups.items())[times.index(min(times))]


def speed_rows(
    folder: Path, given: list[Path], thread_counts: list[int], seconds: float
) -> Iterable[list[str]]:
    """`given` are further files of ours, of the case's architecture."""
    case = CASES[folder.name]
    ours = {scheme: folder / f"{scheme}.onnx" for scheme in case.schemes}
    ours |= {path.name: path for path in given}
    files = {path.stem.removeprefix("int8-"): path for path in sorted(folder.glob("int8-*.onnx"))}
    setups = {form: partial(plain_run, path) for form, path in files.items()}
    if "dynamic" in files:  # On some processors this fusion slows a transformer down.
        skipped = ["SkipLayerNormFusion"]
        setups["dynamic, unfused"] = partial(plain_run, files["dynamic"], skipped=skipped)
    form, int8 = fastest(setups)
    peers = {"int8": int8, "float": partial(plain_run, folder / "float.onnx")}
    if importlib.util.find_spec("openvino"):
        static = {name: partial(openvino_run, files[name]) for name in ("unsigned", "signed")}
        peers["OpenVINO"] = fastest(static)[1]
    for threads in thread_counts:
        calls = {name: setup(threads) for name, setup in peers.items()}
        for scheme, path in ours.items():
            for limit in ("", LIMITED):
                session = kernel_session(path, threads, limit)
                calls[scheme + limit] = run_of(session, folder)
        times = dict(zip(calls, median_times(list(calls.values()), seconds, threads), strict=True))
        speed = {name: f"{times['int8'] / taken:.2f}x" for name, taken in times.items()}
        for scheme in ours:
            columns = [speed.get(c, "") for c in (scheme, scheme + LIMITED, "OpenVINO", "float")]
            yield [
                case.title,
                scheme,
                str(threads),
                f"{times['int8'] * 1e3:.2f} ({form})",
                *columns,
            ]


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
    files = {"float": "float", "int8-dynamic": "onnxruntime's int8", ours: ours}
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
    print(f"{processor()}, {os.cpu_count()} logical cores, onnxruntime {onnxruntime.__version__}.")
    print("Speed relative to onnxruntime's fastest int8, from the median time of a run.")
    given = {name: [Path(path) for case, path in arguments.file if case == name] for name in CASES}
    rows = (
        row
        for folder in folders
        for row in speed_rows(folder, given[folder.name], arguments.threads, arguments.seconds)
    )
    speeds = ["Ours", f"Ours, {LIMITED.upper()} only", "OpenVINO's int8", "Float"]
    print_table(["Case", "Scheme", "Threads", "int8, ms", *speeds], rows)
    for folder in folders:
        if folder.name in MEMORY_CASES and platform.system() == "Linux":
            header = [CASES[folder.name].title, "Session memory, MB", "Share of float"]
            print_table(header, memory_rows(folder))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["build", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--schemes", nargs="+", help="only these, of those that a case has")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=4, help="for each case and thread count")
    parser.add_argument(
        "--file",
        nargs=2,
        action="append",
        default=[],
        metavar=("CASE", "PATH"),
        help="also time this exported file, which has the case's architecture",
    )
    arguments = parser.parse_args()
    for name, path in arguments.file:
        if name not in arguments.cases or not Path(path).is_file():
            parser.error(f"--file {name} {path}: give one of the cases, and a file that exists.")
    for name, case in CASES.items():
        schemes = tuple(s for s in case.schemes if s in (arguments.schemes or case.schemes))
        CASES[name] = Case(case.title, schemes)
    if arguments.step == "time":
        report(arguments)
        return
    from benchmarks import speed_models  # Imports torch, which the timing step must not load.

    for name in arguments.cases:
        speed_models.build(name, list(CASES[name].schemes), arguments.folder / name)


if __name__ == "__main__":
    main()
