"""Export with validation: the steps that `export`, `validate` and the command share."""

import os
import warnings
from dataclasses import replace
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
from quantize_tool.outputs import c_source, onnx_files
from quantize_tool.outputs.drafts import drafting
from quantize_tool.outputs.output_files import OutputFiles
from quantize_tool.runtime.layer_table import layer_table
from quantize_tool.runtime.reader import load_onnx, stored_size
from quantize_tool.runtime.session import release_freed_memory
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import scratch_folder
from quantize_tool.support.plain_text import escaped
from quantize_tool.targets.standard import room_to_grow
from quantize_tool.targets.writing import TARGETS, check_target
from quantize_tool.validation.checks import BATCH_SIZES, Validation
from quantize_tool.validation.compiled import SourceValidation


def export(
    model: nn.Module, example_inputs: Any, path: str | os.PathLike[str], *, target: str = "portable"
) -> Validation:
    """Write one ONNX file with packed weights and a dynamic batch, and validate it.

    `model` comes from `convert`, or is built with `quantize_tool.nn` layers. A file that fails
    validation raises ValidationError and is not kept; an earlier file at `path` then stays.
    The result's `notes`, such as input sizes that the file fixes, are also issued as warnings.

    Args:
        model: The quantized model.
        example_inputs: Inputs as `forward` takes them: a tensor, a tuple or a dict.
        path: The file to write. An earlier one is replaced only if it is an unchanged export.
        target: "portable"; "ort" for Linear layers as onnxruntime's own MatMulNBits; "standard"
            for the int8 kernels of any ONNX runtime; or "qonnx" for FINN and hls4ml, with a
            batch of one. Unless `finetune` has measured them, "standard" takes the ranges of the
            convolutions' outputs from the example, which should then be real data.
            "c" writes no ONNX file, but a C source for one sample at `path`, which ends in .c,
            and its header; the result then has `flash_bytes`, `ram_bytes` and `compiler`.

    Example:
        >>> qt.export(qmodel, (x[:8],), "small.onnx").batch_sizes
        (1, 2, 5)
    """
    validation = export_quietly(model, example_inputs, Path(path), target)
    for note in validation.notes:
        warnings.warn(escaped(note), stacklevel=2)
    return validation


def export_quietly(model: nn.Module, example_inputs: Any, path: Path, target: str) -> Validation:
    """`export` without its warnings."""
    check_target(target)
    with drafting(OutputFiles(path, target)) as drafts:
        validation = write_draft(model, example_inputs, drafts.main, target, None, drafts.companion)
        return replace(validation, notes=(*validation.notes, *drafts.publish()))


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
    with on_cpu(_as_quantized(model, example_inputs)) as quantized:
        ranges = None
        if needs_ranges and not kept_ranges(quantized):
            ranges = measure_ranges(quantized, [_feed(quantized, example_inputs, RANGE_ROWS)])
        feed = _feed(quantized, example_inputs)
        validation = export_feed(quantized, feed, path, target, allowance, ranges, companion)
    release_freed_memory()
    return validation


def validate(model: nn.Module, example_inputs: Any, path: str | os.PathLike[str]) -> Validation:
    """Check an exported file against the model. A mismatch raises ValidationError.

    Args:
        model: The quantized model that the file should hold.
        example_inputs: Inputs as `forward` takes them.
        path: The exported file.

    Example:
        >>> qt.validate(qmodel, (x[:8],), "model.onnx").batch_sizes
        (1, 2, 5)
    """
    with on_cpu(_as_quantized(model, example_inputs)) as quantized:
        return validate_feed(quantized, _feed(quantized, example_inputs), Path(path))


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
    with on_cpu(_as_quantized(model, example_inputs)) as quantized:
        feed = _feed(quantized, example_inputs)
        onnx_files.write_unchecked(quantized, feed, path, TARGETS[target])


def _feed(model: QuantizedModel, example_inputs: Any, most_rows: int = max(BATCH_SIZES)) -> Feed:
    captured = model.quantization.capture
    feed = captured.signature.feed(example_inputs)
    check_feed(model, feed)
    feed = with_rows(feed, captured.batch_axes, min(captured.rows_in(feed), most_rows))
    return {
        spec.name: feed[spec.name].detach().to("cpu", getattr(torch, spec.dtype))
        for spec in captured.inputs
    }


def _as_quantized(model: nn.Module, example_inputs: Any) -> QuantizedModel:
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
    return build(captured, state, plan, captured.signature.feed(example_inputs))
