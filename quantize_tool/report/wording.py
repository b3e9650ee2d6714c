"""The table cells and result lines that the terminal and the HTML report share."""

from quantize_tool.report.figures import Figure, Quality
from quantize_tool.report.verdict import capitalized, number, plus_minus, significant
from quantize_tool.validation.checks import SourceValidation, Validation


def size_text(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6)):
        if size >= factor:
            return f"{size / factor:.2f} {unit}"
    return f"{size / 1e3:.1f} kB"


def time_text(milliseconds: float) -> str:
    return f"{significant(milliseconds, 3)} ms"


def validation_text(validation: Validation) -> str:
    difference = (
        f"largest difference {validation.largest_difference:.1e} (limit {validation.tolerance:g})"
    )
    if isinstance(validation, SourceValidation):
        if validation.compiler is None:
            return "was not run, as there is no C compiler"
        return f"passed, compiled with {validation.compiler}; {difference}"
    sizes = ", ".join(map(str, validation.batch_sizes))
    kernels = ", with and without our kernels" if validation.kernels_checked else ""
    return f"passed at batch sizes {sizes}{kernels}; {difference}"


def figure_cells(figure: Figure) -> tuple[str, str, str]:
    """The float value, the quantized value and the change."""
    unit = figure.unit if figure.unit == "%" else f" {figure.unit}".rstrip()
    quantized = number(figure.quantized) + unit
    if figure.against_float and (figure.unit == "dB" or not figure.float_model):
        return "", quantized, ""  # The float model has no distance from itself.
    change = figure.quantized - figure.float_model
    text = f"{'-' if change < 0 else '+'}{number(abs(change))}{plus_minus(figure.standard_error)}"
    return number(figure.float_model) + unit, quantized, text + (" points" if unit == "%" else unit)


def quality_rows(quality: Quality) -> list[tuple[str, str, str, str]]:
    """The figure to quote, the others of its output, and the first of the worst output."""

    def title(figure: Figure) -> str:
        has_others = any(other.output != figure.output for other in quality.measures)
        name = capitalized(figure.measure)
        return f"{name} of {figure.output}" if has_others else name

    others = [
        f for f in quality.measures if (f.output, f.measure) != (quality.output, quality.measure)
    ]
    shown = [figure for figure in others if figure.output == quality.output]
    rows = [(f"{title(quality)}, {quality.rows:,} {quality.data}", *figure_cells(quality))]
    rows += [(title(figure), *figure_cells(figure)) for figure in shown]
    worst = [
        f for f in others if f.output == quality.worst_output != quality.output and f.against_float
    ]
    return rows + [(f"{title(f)}, the worst output", *figure_cells(f)) for f in worst[:1]]
