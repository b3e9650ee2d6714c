"""The HTML report, and the page of the user's rows. Neither has scripts or outside resources."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from quantize_tool.report import charts, layers, wording
from quantize_tool.report.changed_rows import ChangedRow
from quantize_tool.report.distributions import REACH, Distribution
from quantize_tool.report.outcome import Outcome, side_by_side
from quantize_tool.support.plain_text import without_folders


def render(outcome: Outcome, distributions: Mapping[str, Distribution]) -> str:
    """The report, which is fit to pass on: it holds no rows and no absolute path."""
    rows_page = os.fsencode(Path(outcome.files.get("rows", "")).name).decode(errors="replace")
    values = {"distributions": distributions, "reach": REACH, "charts": charts, "wording": wording}
    return _filled(
        "page",
        outcome,
        values | {"rows_page": rows_page, "layers": layers, "comparison": side_by_side(outcome)},
    )


def render_rows(outcome: Outcome, samples: Sequence[ChangedRow]) -> str:
    return _filled("rows", outcome, {"samples": samples})


def _filled(page: str, outcome: Outcome, values: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: without_folders(value) if type(value) is str else value,
    )
    name = Path(outcome.files.get("onnx") or outcome.files["source"]).name
    return environment.get_template(f"{page}.html.jinja").render(values, outcome=outcome, name=name)
