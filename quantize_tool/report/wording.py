"""The table cells and result lines that the terminal and the HTML report share."""

from quantize_tool.report.layers import LayerSummary
from quantize_tool.report.outcome import Outcome
from quantize_tool.validation.checks import Validation

LAYER_COLUMNS = ("Layer", "Scheme", "Input", "Weights", "Zeros", "Bytes", "Why")


def size_text(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6)):
        if size >= factor:
            return f"{size / factor:.2f} {unit}"
    return f"{size / 1e3:.1f} kB"


def layer_cells(layer: LayerSummary) -> tuple[str, ...]:
    zeros = "" if layer.zeros is None else f"{layer.zeros:.0%}"
    counts = f"{layer.weights:,}", zeros, f"{layer.bytes:,}"
    return layer.name, layer.scheme, layer.activations, *counts, layer.reason


def validation_text(validation: Validation) -> str:
    sizes = ", ".join(map(str, validation.batch_sizes))
    kernels = ", with and without our kernels" if validation.kernels_checked else ""
    return (
        f"passed at batch sizes {sizes}{kernels}; largest difference "
        f"{validation.largest_difference:.1e} (limit {validation.tolerance:g})"
    )


def comparison_rows(outcome: Outcome) -> list[tuple[str, str, str, str]]:
    """What was measured, its float and quantized value, and the change."""
    rows = []
    if quality := outcome.quality:
        unit = "" if quality.measure == "R²" else "%"
        change = f"{quality.quantized - quality.float_model:+.2f} points"
        title = f"{quality.measure.capitalize()}, {quality.rows:,} {quality.data}"
        rows.append(
            (title, f"{quality.float_model:.2f}{unit}", f"{quality.quantized:.2f}{unit}", change)
        )
    size = size_text(outcome.quantized_bytes)
    if outcome.float_bytes:
        rows.append(
            (
                "ONNX file",
                size_text(outcome.float_bytes),
                size,
                f"{outcome.size_ratio:.1f}x smaller",
            )
        )
    else:
        rows.append(("ONNX file", "", size, ""))
    times = outcome.latency_ms
    for key, title in (("quantized", "plain onnxruntime"), ("kernels", "with our kernels")):
        if key in times and "float" in times:
            speed = f"{times['float'] / times[key]:.2f}x the speed"
            rows.append(
                (f"Latency, {title}", f"{times['float']:.3g} ms", f"{times[key]:.3g} ms", speed)
            )
    return rows
