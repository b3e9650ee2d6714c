"""`export` and `validate`."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from quantize_tool.graph.conversion import on_cpu
from quantize_tool.outputs.drafts import drafting
from quantize_tool.outputs.exporting import as_quantized, example_feed, write_draft
from quantize_tool.outputs.output_files import OutputFiles
from quantize_tool.support.plain_text import escaped
from quantize_tool.targets.registry import find_target, validator_of
from quantize_tool.validation.checks import Validation


def export(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    target: str = "portable",
    packing: str | None = None,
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
            batch of one. For a model with exact sums that `finetune` has not measured, "standard"
            takes the ranges of the convolutions' outputs from the example, so give real data.
            "c" writes no ONNX file, but a C source for one sample at `path`, which ends in .c,
            and its header; the result then has `flash_bytes`, `ram_bytes` and `compiler`.
        packing: "coded" entropy-codes every layer, for the smallest file. "fixed" gives coded
            layers a fixed width, for a faster load. The weights are the same in
            both. By default each layer is stored as its scheme says.

    Example:
        >>> qt.export(qmodel, (x[:8],), "small.onnx").batch_sizes
        (1, 2, 5)
    """
    validation = export_quietly(model, example_inputs, Path(path), target, packing)
    for note in validation.notes:
        warnings.warn(escaped(note), stacklevel=2)
    return validation


def export_quietly(
    model: nn.Module, example_inputs: Any, path: Path, target: str, packing: str | None = None
) -> Validation:
    """`export` without its warnings."""
    outputs = OutputFiles(path, find_target(target).with_packing(packing))
    with drafting(outputs) as drafts:
        validation = write_draft(model, example_inputs, outputs.target, drafts.main_draft())
        return replace(validation, notes=(*validation.notes, *drafts.publish()))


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
    with on_cpu(as_quantized(model, example_inputs)) as quantized:
        return validator_of(Path(path))(quantized, example_feed(quantized, example_inputs))
