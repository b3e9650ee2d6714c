"""The coordinates of the report's plots. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantize_tool.report.distributions import BINS, REACH, Distribution
from quantize_tool.report.wording import size_text

_LEFT, _WIDTH, _BOTTOM, _HEIGHT = 60, 890, 130, 120
_CURVE_POINTS = 200


@dataclass(frozen=True)
class Plot:
    title: str
    points: str
    #: The labels at the ends of each axis.
    low: str
    high: str
    first: str
    last: str
    #: The place and label of an upright line.
    mark: tuple[str, str] | None = None


@dataclass(frozen=True)
class Histogram:
    bars: str
    edges: str
    width: int = 3 * BINS
    height: int = 30


def _points(across: Sequence[float], up: Sequence[float]) -> str:
    """Both run from 0 to 1."""
    pairs = zip(across, up, strict=True)
    return " ".join(f"{_LEFT + _WIDTH * x:.1f},{_BOTTOM - _HEIGHT * y:.1f}" for x, y in pairs)


def loss_plot(losses: Sequence[float]) -> Plot | None:
    if len(losses) < 2:
        return None
    span = -(-len(losses) // _CURVE_POINTS)
    chunks = [losses[start : start + span] for start in range(0, len(losses), span)]
    means = [sum(chunk) / len(chunk) for chunk in chunks]
    low, high = min(0.0, *means), max(*means, 1e-12)
    across = [index / (len(means) - 1) for index in range(len(means))]
    points = _points(across, [(mean - low) / (high - low) for mean in means])
    return Plot(
        "loss by step", points, f"{low:.3g}", f"{high:.3g}", "step 1", f"step {len(losses):,}"
    )


def size_plot(curve: Sequence[tuple[int, float]], file_bytes: int) -> Plot | None:
    """Both axes are logarithmic, as the error falls by orders of magnitude."""
    curve = sorted((size, error) for size, error in curve if 0 < error < math.inf)
    if len(curve) < 2 or curve[0][0] == curve[-1][0]:
        return None
    sizes, errors = zip(*curve, strict=True)

    def place(value: float, values: Sequence[float]) -> float:
        reach = math.log(max(values) / min(values))
        return min(max(math.log(value / min(values)) / reach, 0), 1) if reach else 0

    return Plot(
        "error by size",
        _points([place(size, sizes) for size in sizes], [place(error, errors) for error in errors]),
        f"{min(errors):.2g}",
        f"{max(errors):.2g}",
        size_text(sizes[0]),
        size_text(sizes[-1]),
        (f"{_LEFT + _WIDTH * place(file_bytes, sizes):.1f}", f"this file, {size_text(file_bytes)}"),
    )


def histogram(found: Distribution) -> Histogram:
    width, height, peak = Histogram.width, Histogram.height, max(*found.counts, 1)
    bars = "".join(
        f"M{3 * index} {height}v{-height * count / peak:.1f}h3V{height}z"
        for index, count in enumerate(found.counts)
    )
    edges = "".join(
        f"M{width * (edge / REACH + 1) / 2:.1f} 0v{height}" for edge in found.thresholds
    )
    return Histogram(bars, edges)
