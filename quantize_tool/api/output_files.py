"""The files that a run writes, and the report that goes beside an export."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from quantize_tool.report.distributions import Distribution
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.page import render
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import check_writable, replacing


@dataclass(frozen=True)
class OutputFiles:
    onnx: Path

    def __post_init__(self) -> None:
        if self.onnx.suffix.lower() != ".onnx":
            raise InputError(f"The output {self.onnx} must be a file name that ends in .onnx.")

    @property
    def checkpoint(self) -> Path:
        return self.onnx.with_suffix(".safetensors")

    @property
    def recipe(self) -> Path:
        return self.onnx.with_suffix(".recipe.toml")

    @property
    def report(self) -> Path:
        return self.onnx.with_suffix(".html")

    @property
    def state(self) -> Path:
        """The folder of an unfinished run."""
        return self.onnx.with_suffix(".state")

    def check(self, inputs: Iterable[Path], with_checkpoint: bool = True) -> None:
        inputs = list(inputs)
        for path in (self.onnx, self.report, *([self.checkpoint] if with_checkpoint else [])):
            check_writable(path, inputs)


def write_report(outcome: Outcome, distributions: Mapping[str, Distribution]) -> None:
    with replacing(outcome.files["report"]) as draft:
        draft.write_text(render(outcome, distributions), encoding="utf-8")
