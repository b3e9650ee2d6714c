"""Checkpoints: a safetensors file with a JSON plan in its header. See docs/formats.md."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from quantize_tool.errors import InputError, QuantizeError, first_line
from quantize_tool.files import replacing
from quantize_tool.graph.calling import Bound, InputSpec
from quantize_tool.graph.capture import capture
from quantize_tool.graph.model import QuantizedModel, copy_state
from quantize_tool.graph.plan import Choice
from quantize_tool.graph.structure import Slot, map_leaves

CHECKPOINT_VERSION = 1
_HEADER_KEY = "quantize_tool"
StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Header:
    inputs: tuple[InputSpec, ...]
    #: The forward arguments by name; `{"tensor": NAME}` marks the place of an input.
    arguments: dict[str, Any]
    plan: dict[str, Choice]
    metadata: dict[str, Any]


def write_tensors(path: StrPath, tensors: dict[str, torch.Tensor], header: dict[str, Any]) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(stored, draft, {_HEADER_KEY: json.dumps(header)})
        except safetensors.SafetensorError as error:
            raise QuantizeError(
                f"Could not write {path}: {error}. Any earlier file is untouched; free some space."
            ) from error


def read_json_header(path: StrPath, kind: str, newest: int) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header: dict[str, Any] = json.loads((file.metadata() or {})[_HEADER_KEY])
        version = header[f"{kind}_version"]
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the path.") from error
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a whole quantize-tool {kind} ({first_line(error)}). "
            "Give the .safetensors file that `convert` or `save` wrote."
        ) from error
    if version > newest:
        raise InputError(f"{path} is a version {version} {kind}. Upgrade quantize-tool.")
    return header


def save(model: QuantizedModel, path: StrPath) -> None:
    """Write a checkpoint that `load` and `quantize-tool export` read. It holds no pickle."""
    if not isinstance(model, QuantizedModel):
        raise InputError("Only a converted model can be saved. Call quantize_tool.convert first.")
    quantization = model.quantization

    def encode(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Slot | int | float | str | None):
            raise InputError(f"Cannot store the argument {name}. Pass a number, string or tensor.")
        return {"tensor": leaf.name} if isinstance(leaf, Slot) else leaf

    header = {
        "checkpoint_version": CHECKPOINT_VERSION,
        "inputs": [asdict(spec) for spec in quantization.capture.inputs],
        "arguments": map_leaves(encode, quantization.capture.calling.arguments),
        "plan": {name: asdict(choice) for name, choice in quantization.plan.items()},
        "metadata": quantization.metadata,
    }
    write_tensors(path, model.state_dict(), header)


def read_header(path: StrPath) -> Header:
    header = read_json_header(path, "checkpoint", CHECKPOINT_VERSION)
    try:
        inputs = [
            InputSpec(**{k: tuple(v) if isinstance(v, list) else v for k, v in spec.items()})
            for spec in header["inputs"]
        ]
        plan = {name: Choice(**choice) for name, choice in header["plan"].items()}
        return Header(tuple(inputs), header["arguments"], plan, header["metadata"])
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The plan in {path} is damaged ({first_line(error)}).") from error


def _example(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, dict) and value.keys() == {"tensor"} and isinstance(value["tensor"], str):
        return tensors[value["tensor"]]
    if isinstance(value, dict):
        return {key: _example(item, tensors) for key, item in value.items()}
    return tuple(_example(item, tensors) for item in value) if isinstance(value, list) else value


def load(path: StrPath, model: nn.Module) -> QuantizedModel:
    """The saved quantized model. `model` gives the architecture; its weights are not used."""
    header = read_header(path)
    generator = torch.Generator().manual_seed(0)
    tensors = {spec.name: spec.sample(generator=generator) for spec in header.inputs}
    captured, state = capture(model, Bound(_example(header.arguments, tensors)))
    advice = "Give the architecture that was converted, with the same constructor arguments."
    if unknown := sorted(header.plan.keys() - captured.sites.keys()):
        raise InputError(f"{path} has a layer {unknown[0]} that the model lacks. {advice}")
    loaded = QuantizedModel(captured, copy_state(state), header.plan).eval()
    try:
        loaded.load_state_dict(safetensors.torch.load_file(path))
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:300]
        raise InputError(f"{path} does not fit the model. {detail} {advice}") from error
    loaded.quantization.metadata = header.metadata
    return loaded
