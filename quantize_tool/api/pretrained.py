"""`save_pretrained`."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantize_tool import inputs
from quantize_tool.capture.copying import private_copy
from quantize_tool.formats.archives import StrPath
from quantize_tool.graph.conversion import on_cpu
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.hub.folder import PretrainedFolder, check_request
from quantize_tool.runtime.steps import MODEL_FILE
from quantize_tool.support.errors import InputError
from quantize_tool.support.folders import check_folder, write_folder
from quantize_tool.support.plain_text import escaped
from quantize_tool.targets.registry import find_target


@torch.inference_mode(False)
def save_pretrained(
    model: QuantizedModel,
    original: nn.Module,
    folder: StrPath,
    *,
    processor: Any = None,
    target: str = "portable",
) -> None:
    """Write a converted Hugging Face model as a folder for transformers.js and Optimum.

    The folder gets validated ONNX files, with a cache if the model generates, the config, and the
    tokenizer or processor. Only files that an earlier call wrote are replaced.

    Args:
        model: The quantized model, from `convert` or `load`.
        original: The float model that it was made from.
        folder: It is created if it does not exist.
        processor: The tokenizer, image processor, audio feature extractor or speech processor. By
            default the one in the place that `original` was loaded from.
        target: "portable", "ort" or "standard", as for `export`.

    Example:
        >>> from transformers import ResNetConfig, ResNetModel, ViTImageProcessor
        >>> resnet = ResNetModel(ResNetConfig(hidden_sizes=[8], depths=[1], layer_type="basic"))
        >>> small = qt.convert(resnet, torch.rand(2, 3, 32, 32))
        >>> qt.save_pretrained(small, resnet, "web", processor=ViTImageProcessor())
    """
    if not isinstance(model, QuantizedModel):
        raise InputError("Only a converted model can be saved. Call quantize_tool.convert first.")
    notes: list[str] = []
    loaded = inputs.loaded_from(original, notes.append, processor)
    check_request(Path(folder), loaded, kind := find_target(target))
    loaded.module = private_copy(loaded.module).to("cpu", torch.float32).eval()
    captured, metadata = model.quantization.capture, model.quantization.metadata
    prepared = PretrainedFolder.prepare(Path(folder), loaded, captured, metadata, notes.append)
    check_folder(Path(folder), {**prepared.files, MODEL_FILE: None})
    with on_cpu(model) as model:
        files, validation = prepared.contents(model, kind)
    write_folder(Path(folder), files)
    for note in (*notes, *validation.notes):
        warnings.warn(escaped(note), stacklevel=4)
