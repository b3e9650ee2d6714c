"""Export with validation: the steps that `export`, `validate` and the command share."""

import copy
import glob
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from quantize_tool.api import c_source
from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.capture.capture import capture
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.tracing import FreeAxes
from quantize_tool.graph.conversion import build, evaluating
from quantize_tool.graph.model import QuantizedModel, check_feed
from quantize_tool.lowering.lowering import Lowered, lower
from quantize_tool.lowering.ranges import (
    RANGE_ROWS,
    Ranges,
    has_integer_convolutions,
    measure_ranges,
)
from quantize_tool.runtime.layer_table import layer_table
from quantize_tool.runtime.reader import load_onnx, stored_files, stored_size
from quantize_tool.runtime.session import release_freed_memory
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.support.errors import InputError, QuantizeError, ValidationError
from quantize_tool.support.files import check_writable, replacing
from quantize_tool.targets import standard, writing
from quantize_tool.targets.adjusting import adjusted
from quantize_tool.validation.checks import BATCH_SIZES, Validation, target_of, validate_file
from quantize_tool.validation.compiled import SourceValidation
from quantize_tool.validation.qonnx import validate_qonnx
from quantize_tool.validation.standard import validate_standard

#: The metadata entries that go into the ONNX file. The model's source, with its paths, does not.
_PUBLISHED = ("class_names", "preprocessing", "audio")
#: One file takes two more copies of the weights in memory to write, and external data none.
_BASELINE_FILE_LIMIT = 100_000_000
#: For the targets that have no nodes of ours.
_VALIDATORS = {"standard": validate_standard, "qonnx": validate_qonnx}
_NO_RANGES = (
    "The checkpoint holds no ranges of its convolutions' outputs, so onnxruntime will run some of "
    "them in float. For int8 speed, convert the model again with --target standard."
)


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
        path: The file to write.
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
        warnings.warn(note, stacklevel=2)
    return validation


def export_quietly(
    model: nn.Module, example_inputs: Any, path: Path, target: str, allowance: int | None = None
) -> Validation:
    """For the command, which prints the notes itself. A file over `allowance` bytes is not kept."""
    writing.check_target(target)
    check_writable(path)
    with _on_cpu(_as_quantized(model, example_inputs)) as quantized:
        ranges = None
        if target == "standard" and not quantized.quantization.output_ranges:
            ranges = measure_ranges(quantized, [_feed(quantized, example_inputs, RANGE_ROWS)])
        feed = _feed(quantized, example_inputs)
        validation = export_feed(quantized, feed, path, target, allowance, ranges)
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
    with _on_cpu(_as_quantized(model, example_inputs)) as quantized:
        return validate_feed(quantized, _feed(quantized, example_inputs), Path(path))


def validate_feed(model: QuantizedModel, feed: Feed, path: Path) -> Validation:
    """The model must be on the CPU and in eval mode."""
    if path.suffix == ".c":
        return c_source.validate_source(model, feed, path)
    with adjusted(model, target := target_of(path)):
        return _VALIDATORS.get(target, validate_file)(path, model, feed, lower(model).layers)


def trial_size(model: QuantizedModel, example_inputs: Any, target: str) -> int:
    """The most bytes that the file will take once this model is fitted. No file is kept.

    Raises InputError, with the layer and the reason, if the target cannot hold the model.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.c" if target == "c" else "trial.onnx")
        validation = export_quietly(model, example_inputs, path, target)
        if isinstance(validation, SourceValidation):
            return validation.flash_bytes
        return stored_size(path) + standard.room_to_grow(layer_table(load_onnx(path)))


def export_feed(
    model: QuantizedModel,
    feed: Feed,
    path: Path,
    target: str,
    allowance: int | None = None,
    ranges: Ranges | None = None,
) -> Validation:
    """The model must be on the CPU and in eval mode. `ranges` stand in for its own."""
    if target == "c":
        return c_source.export_source(model, feed, path, allowance)
    ranges = model.quantization.output_ranges if ranges is None else ranges
    with adjusted(model, target) as notes:
        if target == "standard" and not ranges and has_integer_convolutions(model):
            notes.append(_NO_RANGES)
        validation = _write_onnx(model, feed, path, target, allowance, ranges)
    return replace(validation, notes=(*notes, *validation.notes))


def _write_onnx(
    model: QuantizedModel,
    feed: Feed,
    path: Path,
    target: str,
    allowance: int | None,
    ranges: Ranges,
) -> Validation:
    lowered = lower(model)
    facts = model.quantization.metadata
    metadata = {key: facts[key] for key in _PUBLISHED if facts.get(key) is not None}
    stale = _earlier_data(path)
    fixed: FreeAxes = {name: [] for name in feed}
    *preferred, fallback = [fixed] if target == "qonnx" else _axis_choices(model)

    def attempt(free: FreeAxes) -> Validation:
        with replacing(path) as draft:
            onnx_model = _to_onnx(model, lowered, feed, free, target, metadata, ranges)
            writing.save(onnx_model, draft, path.name)
            if allowance is not None and (size := stored_size(draft)) > allowance:
                raise QuantizeError(
                    f"The file would take {size:,} bytes, where --max-size allows {allowance:,}. "
                    "Ask for a little less."
                )
            validation = _VALIDATORS.get(target, validate_file)(draft, model, feed, lowered.layers)
        for file in set(stale) - set(stored_files(path) if stale else ()):
            file.unlink(missing_ok=True)
        return validation

    causes = []
    for free in preferred:
        try:
            return attempt(free)
        except (InputError, ValidationError) as error:
            # Some operators, such as adaptive pooling, export only at a fixed size.
            causes.append(f"The export with free sizes was given up: {error}")
    validation = attempt(fallback)
    return replace(validation, notes=(*validation.notes, *causes))


def export_float(model: QuantizedModel, feed: Feed, path: Path) -> None:
    """The float model through the same exporter, as the baseline for size and speed.

    A large one gets external data beside `path`, so give it a folder of its own.
    """
    _write_unchecked(model, feed, path, "portable")


def export_with_free_sizes(model: nn.Module, example_inputs: Any, path: Path) -> None:
    """The `qonnx` file for batches of any size, to score by. Give it a folder of its own."""
    with _on_cpu(_as_quantized(model, example_inputs)) as quantized, adjusted(quantized, "qonnx"):
        _write_unchecked(quantized, _feed(quantized, example_inputs), path, "qonnx")


def _write_unchecked(model: QuantizedModel, feed: Feed, path: Path, target: str) -> None:
    lowered = lower(model)
    *preferred, fallback = _axis_choices(model)
    for free in (*preferred, fallback):
        try:
            onnx_model = _to_onnx(model, lowered, feed, free, target, {}, {})
            return writing.save(onnx_model, path, path.name, _BASELINE_FILE_LIMIT)
        except InputError:
            if free is fallback:
                raise


def _to_onnx(
    model: QuantizedModel,
    lowered: Lowered,
    feed: Feed,
    free: FreeAxes,
    target: str,
    metadata: dict[str, Any],
    ranges: Ranges,
) -> ir.Model:
    captured = model.quantization.capture
    # Two rows where the batch is free, since export fixes an axis of size 1.
    feed = with_rows(feed, captured.batch_axes, 2 if any(free.values()) else 1)
    names = captured.evaluation.output_names
    return writing.to_onnx(lowered, feed, free, names, target, metadata, ranges)


def _axis_choices(model: QuantizedModel) -> list[FreeAxes]:
    specs, axes = model.quantization.capture.inputs, model.quantization.capture.batch_axes
    everything = {spec.name: list(spec.dynamic) for spec in specs}
    batch_only = {spec.name: [axes[spec.name]] if spec.name in axes else [] for spec in specs}
    return [everything] if everything == batch_only else [everything, batch_only]


def _earlier_data(path: Path) -> list[Path]:
    """External data of ours that the file about to be replaced refers to."""
    written = set(path.parent.glob(f"{glob.escape(path.name)}.*.data"))
    try:
        return [file for file in stored_files(path) if file in written] if written else []
    except QuantizeError:
        return []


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


@contextmanager
def _on_cpu(model: QuantizedModel) -> Iterator[QuantizedModel]:
    floats = (p for p in model.parameters() if p.is_floating_point())
    if any(p.device.type != "cpu" or p.dtype != torch.float32 for p in floats):
        model = copy.deepcopy(model).to("cpu", torch.float32)
    with evaluating(model):
        yield model
