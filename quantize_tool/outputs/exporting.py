"""Write a model's file into a private folder, and validate it."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.capture.capture import capture
from quantize_tool.capture.signature import Feed
from quantize_tool.graph.conversion import build, on_cpu
from quantize_tool.graph.model import QuantizedModel, check_feed
from quantize_tool.lowering.ranges import RANGE_ROWS, Ranges, kept_ranges, measure_ranges
from quantize_tool.runtime.layer_table import layer_table
from quantize_tool.runtime.reader import load_onnx, stored_size
from quantize_tool.runtime.session import release_freed_memory
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import scratch_folder
from quantize_tool.targets import onnx_target as onnx_files
from quantize_tool.targets.c import target as c_source
from quantize_tool.targets.c.validation import SourceValidation
from quantize_tool.targets.standard import room_to_grow
from quantize_tool.targets.writing import TARGETS, check_target
from quantize_tool.validation.checks import BATCH_SIZES, Validation


def write_draft(
    model: nn.Module,
    example_inputs: Any,
    path: Path,
    target: str,
    allowance: int | None = None,
    companion: str | None = None,
) -> Validation:
    """Write and validate a file in a private folder. More than `allowance` bytes are an error."""
    needs_ranges = check_target(target).needs_ranges
    with on_cpu(as_quantized(model, example_inputs)) as quantized:
        ranges = None
        if needs_ranges and not kept_ranges(quantized):
            ranges = measure_ranges(
                quantized, [example_feed(quantized, example_inputs, RANGE_ROWS)]
            )
        feed = example_feed(quantized, example_inputs)
        validation = export_feed(quantized, feed, path, target, allowance, ranges, companion)
    release_freed_memory()
    return validation


def validate_feed(model: QuantizedModel, feed: Feed, path: Path) -> Validation:
    """The model must be on the CPU and in eval mode."""
    if path.suffix == TARGETS["c"].suffix:
        return c_source.validate_source(model, feed, path)
    return onnx_files.validate(model, feed, path)


def trial_size(model: QuantizedModel, example_inputs: Any, target: str) -> int:
    """The most bytes that the file will take once this model is fitted. No file is kept.

    Raises InputError, with the layer and the reason, if the target cannot hold the model.
    """
    with scratch_folder() as folder:
        path = folder / f"trial{check_target(target).suffix}"
        validation = write_draft(model, example_inputs, path, target)
        if isinstance(validation, SourceValidation):
            return validation.flash_bytes
        return stored_size(path) + room_to_grow(layer_table(load_onnx(path)))


def export_feed(
    model: QuantizedModel,
    feed: Feed,
    path: Path,
    target: str,
    allowance: int | None = None,
    ranges: Ranges | None = None,
    companion: str | None = None,
) -> Validation:
    """The model must be on the CPU and in eval mode. `ranges` stand in for its own."""
    if TARGETS[target].is_source:
        return c_source.export_source(model, feed, path, allowance, companion)
    ranges = ranges or kept_ranges(model)
    return onnx_files.write_validated(
        model, feed, path, TARGETS[target], allowance, ranges, companion
    )


def export_float(model: QuantizedModel, feed: Feed, path: Path) -> None:
    """The float model through the same exporter, as the baseline for size and speed.

    A large one gets external data beside `path`, so give it a folder of its own.
    """
    onnx_files.write_unchecked(model, feed, path, TARGETS["portable"])


def export_with_free_sizes(model: nn.Module, example_inputs: Any, path: Path, target: str) -> None:
    """An ONNX file to score by, which computes for any batch what the target's does for one row.

    It is not validated. A large one gets external data beside `path`.
    """
    with on_cpu(as_quantized(model, example_inputs)) as quantized:
        feed = example_feed(quantized, example_inputs)
        onnx_files.write_unchecked(quantized, feed, path, TARGETS[target])


def example_feed(
    model: QuantizedModel, example_inputs: Any, most_rows: int = max(BATCH_SIZES)
) -> Feed:
    captured = model.quantization.capture
    feed = captured.interface.signature.feed(example_inputs)
    check_feed(model, feed)
    feed = with_rows(
        feed, captured.interface.batch_axes, min(captured.interface.rows_in(feed), most_rows)
    )
    return {
        spec.name: feed[spec.name].detach().to("cpu", getattr(torch, spec.dtype))
        for spec in captured.interface.inputs
    }


def as_quantized(model: nn.Module, example_inputs: Any) -> QuantizedModel:
    if isinstance(model, QuantizedModel):
        return model
    captured, state = capture(model, example_inputs, trainable=False)
    own = captured.own_quantizers
    plan = {
        n: LayerConfig(own[s.parameter].scheme)
        for n, s in captured.sites.items()
        if s.parameter in own
    }
    is_own_layer = (
        type(module).__module__.startswith("quantize_tool.nn") for module in model.modules()
    )
    if not plan and not any(is_own_layer):
        raise InputError("The model is not quantized. Call quantize_tool.convert on it first.")
    return build(captured, state, plan, captured.interface.signature.feed(example_inputs))
