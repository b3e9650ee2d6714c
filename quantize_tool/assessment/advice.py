"""The change to a run that is likeliest to better its verdict."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass

from quantize_tool.graph.integer_inputs import INT6
from quantize_tool.report.layers import Summary
from quantize_tool.report.verdict import Judgement
from quantize_tool.schemes.presets import FLOAT, INT8

_ROWS = "YOUR_ROWS"


@dataclass(frozen=True)
class Run:
    """What a run was given, and what came of it."""

    given: frozenset[str]
    layers: Summary
    #: None where the file's size does not follow from the widths.
    file_bytes: int | None
    layer_errors: Mapping[str, float]
    max_drop: float | None
    keep: tuple[str, ...]


def changes_to_try(judgement: Judgement, run: Run) -> dict[str, object]:
    """Keywords of `quantize` to set, with None for those to leave out. Empty if all is well."""
    if judgement.verdict == "close" or judgement.reading is None:
        return {}
    if judgement.verdict == "unmeasured":
        return {"eval_data": f"{_ROWS}_TO_SCORE"}
    fitting: dict[str, object] = {"plain_rounding": False} if "plain_rounding" in run.given else {}
    fitting |= {} if "data" in run.given else {"data": _ROWS}
    if fitting:
        return fitting
    limits = None if judgement.is_of_part else judgement.reading.measure.limits
    close = limits(judgement.reading.float_model)[0] if limits else 0
    if run.max_drop is not None and 0 < close < run.max_drop:
        return {"max_drop": float(f"{close:.2g}")}
    layers = run.layers.layers
    if any(layer.activations not in (FLOAT, INT8, INT6) for layer in layers):
        return {"scheme": "ttq", "activations": INT8}
    if all(layer.scheme in (FLOAT, INT8) for layer in layers):
        weights = {layer.name: float(layer.weights) for layer in layers if layer.scheme != FLOAT}
        errors = run.layer_errors or weights
        worst = max(errors, key=errors.__getitem__, default="*")
        return {"keep": [*run.keep, f"{glob.escape(worst)}={FLOAT}"]}
    if run.file_bytes is None:
        is_int4 = any(layer.scheme == "int4" for layer in layers)
        return {"scheme": INT8 if is_int4 else "int4"}
    size = run.file_bytes * (2 if judgement.verdict == "broken" else 1.5)
    larger = f"{size / 1e6:.3g}MB" if size >= 1e6 else f"{size / 1e3:.0f}kB"
    return dict.fromkeys(run.given & {"scheme", "recipe", "max_drop"}) | {"max_size": larger}
