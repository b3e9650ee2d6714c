"""Everything that a finished run reports."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from quantize_tool.graph.model import QuantizedModel
from quantize_tool.report.layers import Summary
from quantize_tool.report.verdict import Verdict
from quantize_tool.tasks.measures import Reading
from quantize_tool.tasks.scoring import Score
from quantize_tool.validation.checks import Validation

#: Of the classes, objects and groups of rows that look lost, this many are listed.
_MOST_PARTS = 5


@dataclass(frozen=True)
class Figure:
    """One measure of one output."""

    output: str
    measure: str
    float_model: float
    quantized: float
    #: Positive where the quantized model is worse.
    drop: float
    standard_error: float
    unit: str
    #: False if it is measured on labels.
    against_float: bool

    @classmethod
    def of(cls, reading: Reading) -> "Figure":
        return cls(
            reading.output,
            reading.measure.name,
            reading.float_model,
            reading.quantized,
            reading.drop,
            reading.standard_error,
            reading.measure.unit.strip(),
            reading.against_float,
        )


@dataclass(frozen=True)
class Quality(Figure):
    """The figure to quote, from the exported file in plain onnxruntime, and all the others."""

    task: str
    #: The main output's agreement with the float model; for an embedding, the neighbours kept.
    agreement: float
    rows: int
    #: Which rows, in words.
    data: str
    measures: tuple[Figure, ...]
    #: The output that is furthest from the float model's.
    worst_output: str

    @classmethod
    def from_score(cls, score: Score, task: str, main_output: str, data: str) -> "Quality":
        own = [r for r in score.readings if r.against_float and r.output == main_output]
        own.sort(key=lambda reading: not reading.measure.name.startswith("agreement"))
        parts = [part.reading for part in score.parts.suspects if part.reading.is_graded]
        return cls(
            **asdict(Figure.of(score.headline)),
            task=task,
            agreement=next(iter(own), score.worst_output or score.headline).quantized,
            rows=score.rows,
            data=data,
            measures=tuple(map(Figure.of, (*score.readings, *parts[:_MOST_PARTS]))),
            worst_output=(score.worst_output or score.headline).output,
        )


@dataclass(frozen=True)
class Int8:
    """The float model as onnxruntime's own tools quantize it: the usual alternative."""

    #: "static" or "dynamic".
    form: str
    bytes: int
    #: On the measure and the rows of the quality; None without real rows to calibrate it on.
    score: float | None
    latency_ms: float = 0.0


@dataclass(frozen=True)
class Outcome:
    """What `quantize` returns. Printing it gives the command's summary, and `as_json` its JSON.

    Example:
        >>> result = qt.quantize(model, x, "int8", plain_rounding=True, output="small.onnx")
        >>> result.quality.measure, result.model(x).shape, sorted(result.files)
        ('agreement', torch.Size([512, 4]), ['checkpoint', 'onnx', 'recipe', 'report', 'rows'])
    """

    scheme: str
    summary: Summary = field(repr=False)
    validation: Validation = field(repr=False)
    #: By role: onnx, or source and header; checkpoint, recipe, report, rows, pretrained.
    files: dict[str, str]
    #: The ONNX file's size, or that of a C source's constants.
    quantized_bytes: int
    #: The float model's ONNX file, from the same exporter.
    float_bytes: int | None = None
    quality: Quality | None = field(default=None, repr=False)
    #: Milliseconds for one row on one thread: float, quantized, and kernels where they exist.
    latency_ms: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = field(default=(), repr=False)
    losses: tuple[float, ...] = field(default=(), repr=False)
    verdict: Verdict = "unmeasured"
    #: The verdict with its figures and what to try next. Empty where nothing was scored.
    verdict_text: str = ""
    #: The quantized model, on the CPU and in eval mode.
    model: QuantizedModel | None = field(default=None, repr=False)
    #: Each layer's share of the error in the outputs.
    error_shares: Mapping[str, float] = field(default_factory=dict, repr=False)
    #: (bytes, predicted error) of the sizes among which the widths were chosen.
    size_curve: tuple[tuple[int, float], ...] = field(default=(), repr=False)
    int8: Int8 | None = field(default=None, repr=False)
    #: How many of the notes were already shown during the run.
    notes_shown: int = field(default=0, repr=False)
    target: str = "portable"

    @property
    def is_for_a_runtime(self) -> bool:
        """False for a C source and a circuit, whose speed onnxruntime's says nothing about."""
        return self.target not in ("c", "qonnx")

    @property
    def size_ratio(self) -> float | None:
        return self.float_bytes / self.quantized_bytes if self.float_bytes else None

    def as_json(self) -> dict[str, Any]:
        facts = {
            "verdict": self.verdict,
            "verdict_text": self.verdict_text,
            "task": self.quality and self.quality.task,
            "scheme": self.scheme,
            "target": self.target,
            "files": self.files,
            "layers": [
                asdict(layer) | {"error_share": self.error_shares.get(layer.name)}
                for layer in self.summary.layers
            ],
            "quality": self.quality and asdict(self.quality),
            "float_bytes": self.float_bytes,
            "quantized_bytes": self.quantized_bytes,
            "size_ratio": self.size_ratio,
            "latency_ms": self.latency_ms,
            "int8": self.int8 and asdict(self.int8),
            "validation": asdict(self.validation),
            "steps": len(self.losses),
            "notes": list(self.notes),
        }
        return {key: _finite(value) for key, value in facts.items()}

    def __str__(self) -> str:
        from quantize_tool.report.terminal import outcome_view, plain_text

        return plain_text(outcome_view(self))


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
