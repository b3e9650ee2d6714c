"""Everything that a finished run reports."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from quantize_tool.graph.model import QuantizedModel
from quantize_tool.report.figures import Int8Peer, Quality
from quantize_tool.report.layers import LAYER_COLUMNS, Summary, layer_cells
from quantize_tool.report.tables import line, plain_text, table
from quantize_tool.report.verdict import Verdict, capitalized
from quantize_tool.report.wording import (
    figure_cells,
    quality_rows,
    size_text,
    time_text,
    validation_text,
)
from quantize_tool.support.plain_text import escaped
from quantize_tool.validation.checks import SourceValidation, Validation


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
    int8: Int8Peer | None = field(default=None, repr=False)
    #: How many of the notes were already shown during the run.
    notes_shown: int = field(default=0, repr=False)
    target: str = "portable"
    #: For a folder that generates, in place of `latency_ms`: milliseconds for each token.
    token_ms: dict[str, float] = field(default_factory=dict, repr=False)
    #: An estimate of the smallest `max_size` whose verdict would be close.
    close_bytes: int | None = None
    #: The same in words.
    size_advice: str = field(default="", repr=False)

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
            "estimated_close_bytes": self.close_bytes,
            "latency_ms": self.latency_ms,
            "token_ms": self.token_ms,
            "int8": self.int8 and asdict(self.int8),
            "validation": asdict(self.validation),
            "steps": len(self.losses),
            "notes": list(self.notes),
        }
        return {key: _finite(value) for key, value in facts.items()}

    def __str__(self) -> str:

        return plain_text(outcome_view(self))


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _size_rows(outcome: Outcome) -> list[tuple[str, str, str, str]]:
    size = size_text(outcome.quantized_bytes)
    cells = "", size, ""
    if outcome.float_bytes:
        cells = size_text(outcome.float_bytes), size, f"{outcome.size_ratio:.1f}x smaller"
    if isinstance(outcome.validation, SourceValidation):
        ram = size_text(outcome.validation.ram_bytes)
        return [("Flash, without the code", *cells), ("RAM, without the stack", "", ram, "")]
    return [("ONNX file", *cells)]


def _token_rows(outcome: Outcome) -> list[tuple[str, str, str, str]]:
    titles = {"quantized": "plain onnxruntime", "kernels": "with our kernels"}
    times = outcome.token_ms.items()
    return [(f"Tokens a second, {titles[key]}", "", f"{1000 / ms:,.0f}", "") for key, ms in times]


def comparison_rows(outcome: Outcome) -> list[tuple[str, str, str, str]]:
    """What was measured, its float and quantized value, and the change."""
    rows = quality_rows(outcome.quality) if outcome.quality else []
    rows += _size_rows(outcome)
    times = outcome.latency_ms
    for key, title in (("quantized", "plain onnxruntime"), ("kernels", "with our kernels")):
        if key in times and "float" in times:
            speed = f"{times['float'] / times[key]:.2f}x the speed"
            rows.append(
                (f"Latency, {title}", time_text(times["float"]), time_text(times[key]), speed)
            )
    rows += _token_rows(outcome)
    if peer := outcome.int8:
        speed = f"{times['float'] / peer.latency_ms:.2f}x the speed"
        facts = [time_text(peer.latency_ms), speed]
        if outcome.quality and peer.score is not None:
            score = figure_cells(replace(outcome.quality, quantized=peer.score))[1]
            facts.insert(0, f"{outcome.quality.measure} {score}")
        title = f"For comparison, onnxruntime's {peer.form} int8"
        rows.append((title, "", size_text(peer.bytes), ", ".join(facts)))
    return rows


def side_by_side(outcome: Outcome) -> list[tuple[str, str, str, str]]:
    """The measure, the bytes and the time of float, of this file and of int8."""
    rows, peer, quality, times = [], outcome.int8, outcome.quality, outcome.latency_ms
    if quality:
        score = peer.score if peer else None
        of_peer = "" if score is None else figure_cells(replace(quality, quantized=score))[1]
        rows.append((capitalized(quality.measure), *figure_cells(quality)[:2], of_peer))
    for number, (title, original, size, ratio) in enumerate(_size_rows(outcome)):
        of_peer = size_text(peer.bytes) if peer and not number else ""
        rows.append((title, original, ", ".join(filter(None, (size, ratio))), of_peer))
    others = [time_text(ms) if ms else "" for ms in (times.get("float"), peer and peer.latency_ms)]
    for key, title in (("quantized", "Time in onnxruntime"), ("kernels", "With our kernels")):
        if key in times:
            rows.append((title, others[0], time_text(times[key]), others[1]))
    return rows + _token_rows(outcome)


_TONES = {
    "close": "bold green",
    "degraded": "bold yellow",
    "broken": "bold red",
    "unmeasured": "bold",
}


def outcome_view(outcome: Outcome) -> RenderableType:
    lines = [f"Note: {note}" for note in outcome.notes[outcome.notes_shown :]]
    lines.append(f"Validation {validation_text(outcome.validation)}.")
    lines += [f"Wrote {path}" for path in outcome.files.values()]
    # On one line whatever the width, so that its command can be copied.
    verdict = Text(
        escaped(outcome.verdict_text), _TONES[outcome.verdict], no_wrap=True, overflow="ignore"
    )
    return Group(
        *([verdict] if outcome.verdict_text else []),
        *([line(outcome.size_advice)] if outcome.size_advice else []),
        table(LAYER_COLUMNS, map(layer_cells, outcome.summary.layers)),
        table(("", "Float", "Quantized", ""), comparison_rows(outcome)),
        *map(line, lines),
    )
