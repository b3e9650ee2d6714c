"""`save` and `load`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from quantize_tool.capture.capture import capture
from quantize_tool.capture.copying import lazy_names, private_copy
from quantize_tool.capture.signature import Bound
from quantize_tool.formats.archives import StrPath, read_json_header
from quantize_tool.graph.kept_ranges import keep_ranges
from quantize_tool.graph.model import QuantizedModel, copy_state
from quantize_tool.hub.sentence_embedding import as_saved
from quantize_tool.outputs.checkpoint_file import (
    CHECKPOINT_VERSION,
    damaged,
    operators_of,
    read_header,
    write_checkpoint,
)
from quantize_tool.support.errors import InputError
from quantize_tool.support.modules import unwrapped

_ADVICE = "Give the architecture that was converted, with the same constructor arguments."


def save(model: QuantizedModel, path: StrPath) -> None:
    """Write a checkpoint that `load` and `quantize-tool export` read. It holds no pickle.

    Args:
        model: The converted model.
        path: The .safetensors file to write. An earlier checkpoint is replaced on success, and
            any other file is refused.

    Example:
        >>> qt.save(qmodel, "model.safetensors")
    """
    if not isinstance(model, QuantizedModel):
        raise InputError("Only a converted model can be saved. Call quantize_tool.convert first.")
    if (path := Path(path)).is_file() and path.stat().st_size:
        fix = "It is not replaced: move it away, or choose another name."
        read_json_header(path, "checkpoint", CHECKPOINT_VERSION, fix)
    write_checkpoint(model, path, path.parent)


def _with_lazy_layers_filled(model: nn.Module, path: StrPath) -> nn.Module:
    """A fresh architecture's lazy layers take their sizes from the checkpoint."""
    if not lazy_names(model):
        return model
    model, saved = private_copy(model), safetensors.torch.load_file(path)
    model.load_state_dict({n: saved[n] for n in lazy_names(model) if n in saved}, strict=False)
    return model


def _example(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, dict) and value.keys() == {"tensor"} and isinstance(value["tensor"], str):
        return tensors[value["tensor"]]
    if isinstance(value, dict):
        return {key: _example(item, tensors) for key, item in value.items()}
    return tuple(_example(item, tensors) for item in value) if isinstance(value, list) else value


@torch.inference_mode(False)
def load(path: StrPath, model: nn.Module) -> QuantizedModel:
    """The saved quantized model, in eval mode.

    Args:
        path: A checkpoint that `save`, `quantize` or the command wrote.
        model: The float model, for its architecture. Its weights are not used.

    Example:
        >>> qt.save(qmodel, "model.safetensors")
        >>> torch.equal(qt.load("model.safetensors", model)(x), qmodel(x))
        True
    """
    header = read_header(path)
    if isinstance(model, QuantizedModel):
        raise InputError("`load` takes the float model as the architecture, not a converted one.")
    if isinstance(model, nn.Module):
        with safetensors.safe_open(path, "pt") as file:
            model = as_saved(unwrapped(model), header.metadata, file.keys())
        model = _with_lazy_layers_filled(model, path)
    generator = torch.Generator().manual_seed(0)
    try:
        tensors = {spec.name: spec.sample(generator=generator) for spec in header.inputs}
        example = Bound(_example(header.arguments, tensors))
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise damaged(path, error) from error
    try:
        captured, state = capture(model, example)
    except InputError as error:
        raise InputError(f"{path} does not fit the model. {error} {_ADVICE}") from error
    if unknown := sorted(header.plan.keys() - captured.sites.keys()):
        raise InputError(f"{path} has a layer {unknown[0]} that the model lacks. {_ADVICE}")
    # The made-up example must not replace what is known of the real one.
    inputs = zip(captured.interface.inputs, header.inputs, strict=True)
    specs = tuple(replace(found, statistics=saved.statistics) for found, saved in inputs)
    captured = replace(captured, interface=replace(captured.interface, inputs=specs))
    loaded = QuantizedModel(captured, copy_state(state), header.plan, header.arithmetic).eval()
    try:
        loaded.load_state_dict(safetensors.torch.load_file(path))
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:300]
        raise InputError(f"{path} does not fit the model. {detail} {_ADVICE}") from error
    if differing := sorted(header.operators ^ operators_of(captured)):
        owner = "the checkpoint" if differing[0] in header.operators else "the model"
        raise InputError(f"{path} does not fit: only {owner} uses {differing[0]}. {_ADVICE}")
    for name in loaded.quantization.quantized_sites:
        loaded.quantization.weight_quantizer(name).tracking = name in header.tracking
    loaded.quantization.metadata = header.metadata
    keep_ranges(loaded, header.output_ranges)
    return loaded
