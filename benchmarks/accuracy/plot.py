"""Draw the README's plot from docs/benchmarks.md: python -m benchmarks.accuracy.plot"""

import re
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullFormatter, ScalarFormatter

DOCS = Path(__file__).parents[2] / "docs"
#: By the first heading of a table: the column to draw, its value in float, and the axis's label.
PANELS = {
    "ResNet-18": ("Top-1, in points", 0, "points of top-1 lost"),
    "MiniLM": ("Neighbours", 100, "% of nearest neighbours lost"),
}
#: By name: the rows that belong to it, and their style.
SERIES = {
    "quantize-tool --max-size": (r"`--max-size \S+`$", "o-"),
    "NNCodec (needs its own decoder)": (r"NNCodec$", "s--"),
    "Brevitas, 2 and 4 bits": (r"Brevitas", "^"),
    "onnxruntime's int8": (r"\w+ int8$", "D"),
}


def table_rows(heading: str) -> Iterator[dict[str, str]]:
    text = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    table = text[text.index(f"| {heading} | Bytes") :].partition("\n\n")[0]
    columns, _, *rows = ([x.strip() for x in row.split("|")[1:-1]] for row in table.splitlines())
    return (dict(zip(columns, row, strict=True)) for row in rows)


def number(cell: str) -> float:
    return float(cell.split()[0].strip("%").replace(",", ""))


def main() -> None:
    figure, panels = plt.subplots(1, len(PANELS), figsize=(9, 3.6), layout="constrained")
    for axes, (model, (column, in_float, label)) in zip(panels, PANELS.items(), strict=True):
        for color, (name, (pattern, style)) in enumerate(SERIES.items()):
            rows = (r for r in table_rows(model) if re.match(pattern, r[model]) and r[column])
            points = sorted((number(r["Bytes"]) / 1e6, in_float - number(r[column])) for r in rows)
            if points:
                axes.plot(*zip(*points, strict=True), style, color=f"C{color}", label=name)
        axes.set(title=model, xlabel="file, MB", ylabel=label, xscale="log")
        low, high = axes.get_xlim()
        axes.set_xticks([size for size in (2, 3, 4, 6, 8, 12, 23) if low <= size <= high])
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.grid(alpha=0.3)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize=8
    )
    figure.savefig(DOCS / "error_against_size.png", dpi=110)


if __name__ == "__main__":
    main()
