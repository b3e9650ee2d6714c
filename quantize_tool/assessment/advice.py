"""The change to a run that is likeliest to better its verdict."""

import glob

from quantize_tool.graph.integer_inputs import INT6
from quantize_tool.job.request import Request
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.verdict import Judgement
from quantize_tool.schemes.presets import FLOAT, INT8

_ROWS = "YOUR_ROWS"
#: At the estimate itself, the next run is as likely to miss as to be close.
_BEYOND_THE_ESTIMATE = 1.08


def changes_to_try(judgement: Judgement, request: Request, outcome: Outcome) -> dict[str, object]:
    """Keywords of `quantize` to set, with None for those to leave out. Empty if all is well."""
    if judgement.verdict == "close" or judgement.reading is None:
        return {}
    if judgement.verdict == "unmeasured":
        return {"eval_data": f"{_ROWS}_TO_SCORE"}
    fitting: dict[str, object] = (
        {"plain_rounding": False} if "plain_rounding" in request.given else {}
    )
    fitting |= {} if "data" in request.given else {"data": _ROWS}
    if fitting:
        return fitting
    limits = None if judgement.is_of_part else judgement.reading.measure.limits
    close = limits(judgement.reading.float_model)[0] if limits else 0
    if request.max_drop is not None and 0 < close < request.max_drop:
        return {"max_drop": float(f"{close:.2g}")}
    layers = outcome.summary.layers
    if any(layer.activations not in (FLOAT, INT8, INT6) for layer in layers):
        return {"scheme": "ttq", "activations": INT8}
    if all(layer.scheme in (FLOAT, INT8) for layer in layers):
        weights = {layer.name: float(layer.weights) for layer in layers if layer.scheme != FLOAT}
        errors = outcome.error_shares or weights
        worst = max(errors, key=errors.__getitem__, default="*")
        return {"keep": [*request.choices.keep, f"{glob.escape(worst)}={FLOAT}"]}
    if not request.target.packs_weights:
        is_int4 = any(layer.scheme == "int4" for layer in layers)
        return {"scheme": INT8 if is_int4 else "int4"}
    size = outcome.quantized_bytes * (2 if judgement.verdict == "broken" else 1.5)
    if outcome.close_bytes:
        size = _BEYOND_THE_ESTIMATE * max(outcome.close_bytes, outcome.quantized_bytes)
    others = dict.fromkeys(request.given & {"scheme", "recipe", "max_drop"})
    return others | {"max_size": as_max_size(size)}


def as_max_size(size: float) -> str:
    return f"{float(f'{size / 1e6:.3g}'):g}MB" if size >= 1e6 else f"{size / 1e3:.0f}kB"
