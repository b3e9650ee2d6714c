"""The HTML report: one file with no scripts and no outside resources."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from quantize_tool.report.distributions import BINS, REACH, Distribution
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.wording import comparison_rows, layer_cells, validation_text

_STYLE = """
:root { color-scheme: light dark; --accent: #2f6fde; --mark: #d9480f; --line: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin: 1.8rem 0 .5rem; font-size: 1.15rem }
.quiet, th { color: #777 } p { margin: .3rem 0 }
.cards { display: grid; gap: .8rem; grid-template-columns: repeat(auto-fit, minmax(13rem, 1fr));
  margin-top: 1.2rem }
.card { border: 1px solid var(--line); border-radius: .5rem; padding: .7rem .9rem }
.card b { display: block; font-size: 1.35rem }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .15rem .6rem; border-bottom: 1px solid var(--line) }
td { font-variant-numeric: tabular-nums } td svg { display: block }
.layers :is(th, td):nth-child(n+4):nth-child(-n+7) { text-align: right }
pre { background: #8882; padding: .8rem; border-radius: .5rem; overflow-x: auto }
svg text { fill: #777; font-size: 12px }
"""
_CURVE_POINTS = 200


def render(outcome: Outcome, distributions: Mapping[str, Distribution]) -> str:
    name = escape(Path(outcome.files["onnx"]).name)
    cards = "".join(
        f'<div class="card"><span class="quiet">{escape(title)}</span><b>{escape(quantized)}</b>'
        + (f"{escape(change)}; float {escape(original)}" if original else "")
        + "</div>"
        for title, original, quantized, change in comparison_rows(outcome)
    )
    sections = {
        "Notes": "".join(f"<p>{escape(note)}</p>" for note in outcome.notes),
        "Training loss": _curve(outcome.losses),
        "Layers": _layer_table(outcome, distributions),
        "Left in float": _float_table(outcome),
        "Run it": f"<pre>{escape(_usage(outcome))}</pre>",
    }
    body = "".join(f"<h2>{title}</h2>{content}\n" for title, content in sections.items() if content)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{name}</title><style>{_STYLE}</style>\n<h1>{name}</h1>"
        f'<p class="quiet">Scheme {escape(outcome.scheme)}. '
        f"Validation {escape(validation_text(outcome.validation))}.</p>\n"
        f'<div class="cards">{cards}</div>\n{body}</html>\n'
    )


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    """Cells are HTML already."""
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>\n" for row in rows)
    return f'<div class="wide"><table class="{kind}"><tr>{head}</tr>\n{body}</table></div>'


def _layer_table(outcome: Outcome, distributions: Mapping[str, Distribution]) -> str:
    rows = []
    for layer in outcome.summary.layers:
        if found := distributions.get(layer.name):
            *cells, reason = map(escape, layer_cells(layer))
            rows.append([*cells, f"{found.error:.1%}", _histogram(found), reason])
    columns = ("Layer", "Scheme", "Input", "Weights", "Zeros", "Bytes", "Error", "Histogram", "Why")
    return _table(columns, rows, "layers") + (
        '<p class="quiet">Histograms show the latent weights in units of their channel\'s root '
        f"mean square, from -{REACH:g} to {REACH:g}; orange lines are the thresholds. Error is the "
        "distance from latent to quantized weights, relative to the latent ones.</p>"
    )


def _float_table(outcome: Outcome) -> str:
    rows = [
        (escape(layer.name), f"{layer.weights:,}", escape(layer.reason))
        for layer in outcome.summary.layers
        if layer.zeros is None
    ]
    return _table(("Layer", "Weights", "Why"), rows) if rows else "<p>No layer.</p>"


def _histogram(found: Distribution) -> str:
    width, height, peak = 3 * BINS, 30, max(*found.counts, 1)
    bars = "".join(
        f"M{3 * index} {height}v{-height * count / peak:.1f}h3V{height}z"
        for index, count in enumerate(found.counts)
    )
    edges = "".join(
        f"M{width * (edge / REACH + 1) / 2:.1f} 0v{height}" for edge in found.thresholds
    )
    return (
        f'<svg width="{width}" height="{height}" role="img" aria-label="weight histogram">'
        f'<path d="{bars}" fill="var(--accent)"/><path d="{edges}" stroke="var(--mark)"/></svg>'
    )


def _curve(losses: Sequence[float]) -> str:
    if len(losses) < 2:
        return "<p>No training steps were taken.</p>"
    span = -(-len(losses) // _CURVE_POINTS)
    chunks = [losses[start : start + span] for start in range(0, len(losses), span)]
    means = [sum(chunk) / len(chunk) for chunk in chunks]
    low, high = min(0.0, *means), max(*means, 1e-12)
    points = " ".join(
        f"{50 + 900 * index / (len(means) - 1):.1f},{130 - 120 * (mean - low) / (high - low):.1f}"
        for index, mean in enumerate(means)
    )
    return (
        '<svg viewBox="0 0 960 152" role="img" aria-label="loss by step">'
        '<path d="M50 10V130H950" fill="none" stroke="var(--line)"/>'
        f'<polyline points="{points}" fill="none" stroke="var(--accent)" stroke-width="2"/>'
        f'<text x="44" y="16" text-anchor="end">{high:.3g}</text>'
        f'<text x="44" y="132" text-anchor="end">{low:.3g}</text><text x="50" y="147">step 1</text>'
        f'<text x="950" y="147" text-anchor="end">step {len(losses):,}</text></svg>'
    )


def _usage(outcome: Outcome) -> str:
    file, shapes = Path(outcome.files["onnx"]).name, outcome.validation.input_shapes
    inputs = "".join(
        f"    {name!r}: ...,  # a NumPy array of shape [{', '.join(map(str, shape))}]\n"
        for name, shape in shapes.items()
    )
    return (
        "import quantize_tool as qt\n\n"
        f"session = qt.open_session({file!r})  # or onnxruntime.InferenceSession, without kernels\n"
        f"outputs = session.run(None, {{\n{inputs}}})"
    )
