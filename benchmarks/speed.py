"""Speed of exported files against the int8 of onnxruntime and of OpenVINO, as Markdown.

python -m benchmarks.speed build FOLDER   # writes the missing files; needs the benchmarks extra
python -m benchmarks.speed time FOLDER    # a few minutes; wants a quiet machine
"""

import argparse
import importlib.util
import multiprocessing
import os
import platform
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnxruntime
from onnxruntime import InferenceSession

from benchmarks.avx2_only import avx2_process
from benchmarks.speed_peers import feed_for, peers_of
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
    "dinov2": Case("DINOv2-small, 257 tokens", ("bitnet",)),
    "mlp": Case("MLP, 10 layers 1024 wide, 100 rows", ("bitnet",)),
    "linear-1": Case("Linear 4096x4096, 1 row", ("bitnet",)),
}
MEMORY_CASES = ("distilbert", "minilm")


def processor() -> str:
    """On Linux with the family and model, since a virtual machine often hides the full name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    if "model name" not in facts or "cpu family" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def run_of(session: InferenceSession, folder: Path) -> Run:
    return partial(session.run, None, feed_for((x.name for x in session.get_inputs()), folder))


def openvino_run(path: Path, threads: int) -> Run:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    model = openvino.Core().compile_model(path, "CPU", settings)
    feed = feed_for((x.any_name for x in model.inputs), path.parent)
    return partial(model.create_infer_request().infer, feed)


def plain_run(path: Path, threads: int, skipped: list[str] | None = None) -> Run:
    options = session_options(threads=threads, kernels=False)
    session = InferenceSession(path, options, PROVIDERS, disabled_optimizers=skipped)
    return run_of(session, path.parent)


def fastest(setups: dict[str, Callable[[int], Run]]) -> tuple[str, Callable[[int], Run]]:
    """The set-up that is fastest on one thread, with its name."""
    times = median_times([setup(1) for setup in setups.values()], 0.5, threads=1)
    return list(setups.items())[times.index(min(times))]


@dataclass(frozen=True)
class Speeds:
    """One contest. All but `int8_seconds` are relative to onnxruntime's fastest int8."""

    int8_form: str
    int8_seconds: float
    by_name: dict[str, float]

    def cell(self, name: str) -> str:
        return f"{self.by_name[name]:.2f}x" if name in self.by_name else ""


def time_files(
    peers: Path, ours: dict[str, Path], thread_counts: list[int], seconds: float, *, brief: bool
) -> list[Speeds]:
    """A contest for each thread count. If `brief`, only int8 and our library take part."""
    files = {path.stem.removeprefix("int8-"): path for path in sorted(peers.glob("int8-*.onnx"))}
    forms = {form: partial(plain_run, path) for form, path in files.items()}
    if "dynamic" in files:  # On some processors this fusion slows a transformer down.
        skipped = ["SkipLayerNormFusion"]
        forms["dynamic, unfused"] = partial(plain_run, files["dynamic"], skipped=skipped)
    form, int8 = fastest(forms)
    setups = {"int8": int8}
    if importlib.util.find_spec("openvino"):
        static = {name: partial(openvino_run, files[name]) for name in ("unsigned", "signed")}
        setups["OpenVINO"] = fastest(static)[1]
    if not brief:
        setups["float"] = partial(plain_run, peers / "float.onnx")
    contests = []
    for threads in thread_counts:
        calls = {name: setup(threads) for name, setup in setups.items()}
        for name, path in ours.items():
            calls[name] = run_of(create_session(path, threads=threads, kernels=True), peers)
            if not brief:
                calls[f"{name} without"] = run_of(create_session(path, threads=threads), peers)
        times = median_times(list(calls.values()), seconds, threads)
        speeds = {name: times[0] / taken for name, taken in zip(calls, times, strict=True)}
        contests.append(Speeds(form, times[0], speeds))
    return contests


def contestants(folder: Path, given: list[Path]) -> dict[Path, dict[str, Path]]:
    """Our files by name, under the folder of their peers."""
    groups = {folder: {scheme: folder / f"{scheme}.onnx" for scheme in CASES[folder.name].schemes}}
    for path in given:
        # Once a process has loaded our library, the files that onnxruntime saves name its domain.
        with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
            peers = fresh_process.apply(peers_of, (path, folder))
        groups.setdefault(peers, {})[path.name] = path
    return {peers: ours for peers, ours in groups.items() if ours}


def speed_rows(
    case: str, arguments: argparse.Namespace, avx2: Executor | None
) -> Iterable[list[str]]:
    given = [Path(path) for name, path in arguments.file if name == case]
    for peers, ours in contestants(arguments.folder / case, given).items():
        contest = partial(time_files, peers, ours, arguments.threads)
        contests = contest(arguments.seconds, brief=False)
        limited = avx2.submit(contest, arguments.seconds / 2, brief=True).result() if avx2 else []
        for number, (threads, speeds) in enumerate(zip(arguments.threads, contests, strict=True)):
            int8 = f"{speeds.int8_seconds * 1e3:.2f} ({speeds.int8_form})"
            for name in ours:
                cells = [speeds.cell(n) for n in (name, f"{name} without", "OpenVINO", "float")]
                cells += [limited[number].cell(n) for n in (name, "OpenVINO") if limited]
                yield [CASES[case].title, name, str(threads), int8, *cells]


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
    with avx2_process() if arguments.avx2 else nullcontext() as avx2:
        header = ["Case", "Scheme", "Threads", "int8, ms", "Ours", "Without the library"]
        header += ["OpenVINO's int8", "Float"]
        if avx2:
            print("In the AVX2 columns, the int8 that they are relative to has only AVX2 too.")
            header += ["AVX2: ours", "AVX2: OpenVINO's int8"]
        elif arguments.avx2:
            print("There are no AVX2 columns, as a process cannot be limited to AVX2 here.")
        print_table(header, (r for c in arguments.cases for r in speed_rows(c, arguments, avx2)))
    for folder in folders:
        is_measured = folder.name in MEMORY_CASES and CASES[folder.name].schemes
        if is_measured and platform.system() == "Linux":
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
    parser.add_argument("--no-avx2", dest="avx2", action="store_false", help="skip those columns")
    parser.add_argument(
        "--file",
        nargs=2,
        action="append",
        default=[],
        metavar=("CASE", "PATH"),
        help="also time this exported file, which has the case's architecture and any inputs",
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
