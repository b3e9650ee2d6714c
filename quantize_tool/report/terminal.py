"""Summaries for the terminal."""

import io

from rich.console import Console, Group, RenderableType
from rich.text import Text

from quantize_tool.report.layers import Summary
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.tables import line, table
from quantize_tool.report.wording import (
    LAYER_COLUMNS,
    comparison_rows,
    layer_cells,
    size_text,
    validation_text,
)
from quantize_tool.support.plain_text import escaped

_TONES = {
    "close": "bold green",
    "degraded": "bold yellow",
    "broken": "bold red",
    "unmeasured": "bold",
}


def plan_view(summary: Summary) -> RenderableType:
    ratio = summary.float_bytes / summary.predicted_bytes
    lines = [
        f"Predicted size: {size_text(summary.predicted_bytes)}, from "
        f"{size_text(summary.float_bytes)} in float ({ratio:.1f}x smaller)."
    ]
    if len(set(summary.sizes.values())) > 1:
        sizes = (
            f"{width} {size_text(size)} ({summary.float_bytes / size:.1f}x)"
            for width, size in summary.sizes.items()
        )
        lines.append(f"Sizes on offer, and any between them: {', '.join(sizes)}.")
    if summary.unreached:
        lines.append(f"No gradient reaches: {', '.join(summary.unreached)}.")
    layers = table(LAYER_COLUMNS, map(layer_cells, summary.layers))
    return Group(layers, *map(line, [*lines, *summary.notes]))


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
        table(LAYER_COLUMNS, map(layer_cells, outcome.summary.layers)),
        table(("", "Float", "Quantized", ""), comparison_rows(outcome)),
        *map(line, lines),
    )


def plain_text(view: RenderableType) -> str:
    stream = io.StringIO()
    Console(file=stream, width=160, color_system=None).print(view, crop=False)
    return stream.getvalue()
