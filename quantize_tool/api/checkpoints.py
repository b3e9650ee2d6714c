"""Checkpoints: a safetensors file with a JSON plan in its header. See docs/formats.md."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from quantize_tool.capture.capture import Capture, capture
from quantize_tool.capture.copying import lazy_names, private_copy
from quantize_tool.capture.nodes import arguments, op_name
from quantize_tool.capture.signature import Bound, InputSpec
from quantize_tool.capture.structure import Slot, map_leaves
from quantize_tool.formats.archives import StrPath, read_json_header, write_tensors
from quantize_tool.graph.model import QuantizedModel, copy_state
from quantize_tool.hub.sentence_embedding import as_saved
from quantize_tool.lowering.ranges import Ranges, keep_ranges, kept_ranges
from quantize_tool.outputs.source_paths import located_source, relative_source
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.support import seals
from quantize_tool.support.errors import InputError, first_line
from quantize_tool.support.wrappers import unwrapped

#: The newest. It rounds shortcuts, and a model that has none to round is written as version 1.
CHECKPOINT_VERSION = 2
_ACTIVATIONS = {"relu", "leaky_relu", "relu6", "hardtanh", "elu", "selu", "gelu", "silu", "mish"}
_ACTIVATIONS |= {"hardswish", "hardsigmoid", "sigmoid", "tanh", "softplus"}
_ADVICE = "Give the architecture that was converted, with the same constructor arguments."


@dataclass(frozen=True)
class Header:
    inputs: tuple[InputSpec, ...]
    #: The forward arguments by name; `{"tensor": NAME}` marks the place of an input.
    arguments: dict[str, Any]
    plan: dict[str, LayerConfig]
    metadata: dict[str, Any]
    #: What tensor shapes do not tell of an architecture: activations, strides and the like.
    operators: frozenset[str]
    #: The layers whose scales and thresholds follow the weights, instead of the stored values.
    tracking: frozenset[str]
    output_ranges: Ranges
    rounds_shortcuts: bool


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
    write(model, path, path.parent)


def write(model: QuantizedModel, path: Path, folder: Path, owner: str | None = None) -> None:
    """Write a checkpoint that is to stand in `folder`. With an `owner` it is sealed."""
    quantization, metadata = model.quantization, dict(model.quantization.metadata)
    if "source" in metadata:
        metadata["source"] = relative_source(metadata["source"], folder)

    def encode(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Slot | int | float | str | None):
            raise InputError(f"Cannot store the argument {name}. Pass a number, string or tensor.")
        return {"tensor": leaf.name} if isinstance(leaf, Slot) else leaf

    header = {
        "checkpoint_version": CHECKPOINT_VERSION if quantization.eval_graph.shortcuts else 1,
        "inputs": [asdict(spec) for spec in quantization.capture.inputs],
        "arguments": map_leaves(encode, quantization.capture.signature.arguments),
        "plan": {
            name: {"weights": c.scheme, "activations": c.activations, "reason": c.reason}
            for name, c in quantization.plan.items()
        },
        # For readers that do not have the architecture.
        "weights": {
            name: {
                "tensor": site.parameter,
                "channel_axis": site.channel_axis,
                "computed": site.computed,
            }
            for name, site in quantization.capture.sites.items()
            if name in quantization.plan
        },
        "tracking": [
            name
            for name in quantization.quantized_sites
            if quantization.weight_quantizer(name).tracking
        ],
        "operators": sorted(_operators(quantization.capture)),
        "metadata": metadata,
        "output_ranges": kept_ranges(model),
    }
    write_tensors(path, model.state_dict(), header | ({"seal": seals.BLANK} if owner else {}))
    if owner:
        seals.seal(path, owner)


def read_header(path: StrPath) -> Header:
    fix = "Give the .safetensors file that `convert` or `save` wrote."
    header = read_json_header(path, "checkpoint", CHECKPOINT_VERSION, fix)
    try:
        inputs = [
            InputSpec(
                **spec | {key: tuple(spec[key]) for key in ("shape", "dynamic", "statistics")}
            )
            for spec in header["inputs"]
        ]
        plan = {
            name: LayerConfig(c["weights"], c["activations"], c["reason"])
            for name, c in header["plan"].items()
        }
        operators, tracking = frozenset(header["operators"]), frozenset(header["tracking"])
        metadata = dict(header["metadata"])
        if "source" in metadata:
            metadata["source"] = located_source(metadata["source"], Path(path).parent)
        ranges = {
            name: (float(low), float(high))
            for name, (low, high) in header.get("output_ranges", {}).items()
        }
        rounds = int(header["checkpoint_version"]) > 1
        return Header(
            tuple(inputs), header["arguments"], plan, metadata, operators, tracking, ranges, rounds
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(path, error) from error


def _damaged(path: StrPath, error: Exception) -> InputError:
    return InputError(f"The plan in {path} is damaged ({first_line(error)}). Save the model again.")


def _operators(captured: Capture) -> set[str]:
    """Coarse on purpose: a newer release of the model's library must still give the same."""
    found = set()
    for node in captured.evaluation.trace.module.graph.nodes:
        name, named = op_name(node), arguments(node)
        if name in _ACTIVATIONS:
            # Libraries write this form of GELU now as one operator, now as a formula.
            found.add("tanh" if named.get("approximate") == "tanh" else name)
        elif name.startswith("conv") and "dilation" in named:
            sizes = {key: named[key] for key in ("stride", "padding", "dilation")}
            found.add(f"convolution {' '.join(f'{key}={size}' for key, size in sizes.items())}")
    return found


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
        raise _damaged(path, error) from error
    try:
        captured, state = capture(model, example)
    except InputError as error:
        raise InputError(f"{path} does not fit the model. {error} {_ADVICE}") from error
    if unknown := sorted(header.plan.keys() - captured.sites.keys()):
        raise InputError(f"{path} has a layer {unknown[0]} that the model lacks. {_ADVICE}")
    # The made-up example must not replace what is known of the real one.
    inputs = zip(captured.inputs, header.inputs, strict=True)
    specs = tuple(replace(found, statistics=saved.statistics) for found, saved in inputs)
    captured = replace(captured, inputs=specs)
    loaded = QuantizedModel(
        captured, copy_state(state), header.plan, header.rounds_shortcuts
    ).eval()
    try:
        loaded.load_state_dict(safetensors.torch.load_file(path))
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:300]
        raise InputError(f"{path} does not fit the model. {detail} {_ADVICE}") from error
    if differing := sorted(header.operators ^ _operators(captured)):
        owner = "the checkpoint" if differing[0] in header.operators else "the model"
        raise InputError(f"{path} does not fit: only {owner} uses {differing[0]}. {_ADVICE}")
    for name in loaded.quantization.quantized_sites:
        loaded.quantization.weight_quantizer(name).tracking = name in header.tracking
    loaded.quantization.metadata = header.metadata
    keep_ranges(loaded, header.output_ranges)
    return loaded
