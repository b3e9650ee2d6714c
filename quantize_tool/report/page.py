"""The HTML report: one file with no scripts and no outside resources."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from quantize_tool.report import charts, wording
from quantize_tool.report.distributions import REACH, Distribution
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.samples import ChangedRow


def render(
    outcome: Outcome, distributions: Mapping[str, Distribution], samples: Sequence[ChangedRow] = ()
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(
        outcome=outcome,
        name=Path(outcome.files.get("onnx") or outcome.files["source"]).name,
        distributions=distributions,
        samples=samples,
        reach=REACH,
        charts=charts,
        wording=wording,
    )
