"""Everything that a finished run reports."""

from dataclasses import asdict, dataclass, field
from typing import Any

from quantize_tool.report.layers import Summary
from quantize_tool.validation.checks import Validation


@dataclass(frozen=True)
class Quality:
    """The quantized figure comes from the exported file in plain onnxruntime."""

    #: "accuracy" or "R²"; "agreement" with the float model where there are no labels.
    measure: str
    float_model: float
    quantized: float
    agreement: float
    rows: int
    #: Which rows, in words.
    data: str


@dataclass(frozen=True)
class Outcome:
    scheme: str
    summary: Summary
    validation: Validation
    #: By role: onnx, checkpoint, recipe, report.
    files: dict[str, str]
    quantized_bytes: int
    #: The float model's ONNX file, from the same exporter.
    float_bytes: int | None = None
    quality: Quality | None = None
    #: Milliseconds for one row on one thread: float, quantized, and kernels where they exist.
    latency_ms: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    losses: tuple[float, ...] = ()

    @property
    def size_ratio(self) -> float | None:
        return self.float_bytes / self.quantized_bytes if self.float_bytes else None

    def as_json(self) -> dict[str, Any]:
        return {
            "scheme": self.scheme,
            "files": self.files,
            "layers": [asdict(layer) for layer in self.summary.layers],
            "quality": self.quality and asdict(self.quality),
            "float_bytes": self.float_bytes,
            "quantized_bytes": self.quantized_bytes,
            "size_ratio": self.size_ratio,
            "latency_ms": self.latency_ms,
            "validation": asdict(self.validation),
            "steps": len(self.losses),
            "notes": list(self.notes),
        }
