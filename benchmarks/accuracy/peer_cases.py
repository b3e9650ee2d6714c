"""The rows and the reporting that the peers of `pretrained` share."""

from pathlib import Path

from benchmarks.accuracy import pretrained
from benchmarks.accuracy.runs import Result, print_row
from quantize_tool import Listener
from quantize_tool.inputs import Split
from quantize_tool.job.job import Job
from quantize_tool.job.opening import open_job
from quantize_tool.job.sources import Sources
from quantize_tool.tasks.scoring import Score


def opened(network: str, data: Path, results: Path) -> Job:
    source, *flags = map(str, pretrained.cases(data, results)[f"{network}-ttq"])
    given = dict(zip(flags[::2], flags[1::2], strict=True))
    rows = {Split.TRAINING: given["--data"], Split.EVALUATION: given["--eval-data"]}
    sources = Sources(source, data=rows)
    return open_job(sources, sources.load_model(Listener()), Listener(), trainable=False)


def summary(path: Path, found: Score) -> Result:
    figures = {r.measure.name: [r.quantized, r.float_model] for r in found.readings}
    return {"bytes": path.stat().st_size, "measures": figures}


def print_result(case: str, setting: str, result: Result) -> None:
    figures = (f"{name} {q:.2f} against {f:.2f}" for name, (q, f) in result["measures"].items())
    cost = f"{result['cpu_seconds']:.0f} s of CPU"
    print_row(case, setting, "; ".join(figures), f"{result['bytes']:,} bytes", cost)
