"""The files that a run writes, and the report that goes beside an export."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from quantize_tool.api import c_source
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.report.distributions import Distribution
from quantize_tool.report.layers import summarise
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.page import render
from quantize_tool.report.samples import ChangedRow
from quantize_tool.runtime.library import MISSING, find_library
from quantize_tool.runtime.reader import stored_size
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import check_writable, replacing
from quantize_tool.targets.writing import TARGETS
from quantize_tool.validation.checks import Validation
from quantize_tool.validation.compiled import SourceValidation

#: How Python holds the bytes of a file name that are no UTF-8.
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class OutputFiles:
    #: The file to ship: ONNX, or a C source.
    main: Path
    target: str = "portable"

    def __post_init__(self) -> None:
        if TARGETS[self.target].is_source:
            return
        if self.main.suffix.lower() != ".onnx":
            source = " For a C source, add --target c." * (self.main.suffix == ".c")
            raise InputError(
                f"The output {self.main} must be a file name that ends in .onnx.{source}"
            )
        if _NOT_UTF8.search(str(self.main.absolute())):
            raise InputError(
                f"onnxruntime could not open {self.main.absolute()}, as that path is not valid "
                "UTF-8. Choose another with -o."
            )

    @classmethod
    def beside(cls, folder: Path, stem: str, label: str, target: str) -> "OutputFiles":
        """The default names."""
        name = ".".join(filter(None, (_NOT_UTF8.sub("_", stem), label)))
        return cls(folder / f"{name}{TARGETS[target].suffix}", target)

    @property
    def shipped(self) -> dict[str, Path]:
        """By role."""
        if TARGETS[self.target].is_source:
            return {"source": self.main, "header": c_source.header_of(self.main)}
        return {"onnx": self.main}

    @property
    def checkpoint(self) -> Path:
        return self.main.with_suffix(".safetensors")

    @property
    def recipe(self) -> Path:
        return self.main.with_suffix(".recipe.toml")

    @property
    def report(self) -> Path:
        return self.main.with_suffix(".html")

    @property
    def state(self) -> Path:
        """The folder of an unfinished run."""
        return self.main.with_suffix(".state")

    @property
    def paths(self) -> tuple[Path, ...]:
        return *self.shipped.values(), self.checkpoint, self.recipe, self.report, self.state

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs off these files. The system frees the lock of a run that is killed."""
        path = self.main.with_name(f".{self.main.stem}.lock")
        lock = filelock.FileLock(path, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another run is writing {self.main}. Wait for it, or choose another name with -o."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses; there the library removes it on release.
                path.unlink()
            lock.release()

    def check(self, inputs: Iterable[Path], with_checkpoint: bool = True) -> None:
        inputs = list(inputs)
        if TARGETS[self.target].is_source:
            c_source.check_path(self.main, inputs)
        for path in (self.main, self.report, *([self.checkpoint] if with_checkpoint else [])):
            check_writable(path, inputs)


def export_outcome(
    model: QuantizedModel, validation: Validation, outputs: OutputFiles, label: str = ""
) -> Outcome:
    """What is known of a file that was just written. `label` names the scheme."""
    layers = summarise(model)
    lacks_kernels = outputs.target == "portable" and not find_library()
    files = outputs.shipped | {"report": outputs.report}
    return Outcome(
        label or ", ".join(dict.fromkeys(layer.scheme for layer in layers.layers)),
        layers,
        validation,
        {role: str(path) for role, path in files.items()},
        validation.flash_bytes
        if isinstance(validation, SourceValidation)
        else stored_size(outputs.main),
        notes=(*layers.notes, *validation.notes, *[MISSING] * lacks_kernels),
        target=outputs.target,
    )


def write_report(
    outcome: Outcome, distributions: Mapping[str, Distribution], samples: Sequence[ChangedRow] = ()
) -> None:
    with replacing(outcome.files["report"]) as draft:
        # A file name need not be valid UTF-8.
        draft.write_text(render(outcome, distributions, samples), "utf-8", "replace")
