"""The files that a run writes, and the report that goes beside an export."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from quantize_tool.report.distributions import Distribution
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.page import render
from quantize_tool.report.samples import ChangedRow
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import check_writable, replacing

#: How Python holds the bytes of a file name that are no UTF-8.
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class OutputFiles:
    onnx: Path

    def __post_init__(self) -> None:
        if self.onnx.suffix.lower() != ".onnx":
            raise InputError(f"The output {self.onnx} must be a file name that ends in .onnx.")
        if _NOT_UTF8.search(str(self.onnx.absolute())):
            raise InputError(
                f"onnxruntime could not open {self.onnx.absolute()}, as that path is not valid "
                "UTF-8. Choose another with -o."
            )

    @staticmethod
    def default_path(folder: Path, stem: str, label: str = "") -> Path:
        return folder / ".".join(filter(None, [_NOT_UTF8.sub("_", stem), label, "onnx"]))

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

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.onnx, self.checkpoint, self.recipe, self.report, self.state

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs off these files. The system frees the lock of a run that is killed."""
        path = self.onnx.with_name(f".{self.onnx.stem}.lock")
        lock = filelock.FileLock(path, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another run is writing {self.onnx}. Wait for it, or choose another name with -o."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses; there the library removes it on release.
                path.unlink()
            lock.release()

    def check(self, inputs: Iterable[Path], with_checkpoint: bool = True) -> None:
        inputs = list(inputs)
        for path in (self.onnx, self.report, *([self.checkpoint] if with_checkpoint else [])):
            check_writable(path, inputs)


def write_report(
    outcome: Outcome, distributions: Mapping[str, Distribution], samples: Sequence[ChangedRow] = ()
) -> None:
    with replacing(outcome.files["report"]) as draft:
        # A file name need not be valid UTF-8.
        draft.write_text(render(outcome, distributions, samples), "utf-8", "replace")
