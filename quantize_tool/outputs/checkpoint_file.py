"""Checkpoints: a safetensors file with a JSON plan in its header. See docs/formats.md."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from quantize_tool.capture.capture import Capture
from quantize_tool.capture.interface import InputSpec
from quantize_tool.capture.nodes import arguments, op_name
from quantize_tool.capture.structure import Slot, map_leaves
from quantize_tool.formats.archives import StrPath, read_json_header, write_tensors
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.kept_ranges import Ranges, kept_ranges
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.outputs.source_paths import located_source, relative_source
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.schemes.presets import CODED
from quantize_tool.support import seals
from quantize_tool.support.errors import InputError, first_line

#: The newest. Version 2 rounds shortcuts and 3 has coded layers or bytes.
#: A model gets the lowest that it needs.
CHECKPOINT_VERSION = 3
_ACTIVATIONS = {"relu", "leaky_relu", "relu6", "hardtanh", "elu", "selu", "gelu", "silu", "mish"}
_ACTIVATIONS |= {"hardswish", "hardsigmoid", "sigmoid", "tanh", "softplus"}


@dataclass(frozen=True)
class CheckpointHeader:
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
    arithmetic: Arithmetic


def write_checkpoint(
    model: QuantizedModel, path: Path, folder: Path, owner: str | None = None
) -> None:
    """Write a checkpoint that is to stand in `folder`. With an `owner` it is sealed."""
    quantization, metadata = model.quantization, dict(model.quantization.metadata)
    if "source" in metadata:
        metadata["source"] = relative_source(metadata["source"], folder)

    def encode(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Slot | int | float | str | None):
            raise InputError(f"Cannot store the argument {name}. Pass a number, string or tensor.")
        return {"tensor": leaf.name} if isinstance(leaf, Slot) else leaf

    is_coded = any(c.scheme.partition(":")[0] == CODED for c in quantization.plan.values())
    is_newest = is_coded or bool(quantization.on_bytes)
    header: dict[str, Any] = {
        "checkpoint_version": 3 if is_newest else 2 if quantization.eval_graph.shortcuts else 1,
        "inputs": [asdict(spec) for spec in quantization.interface.inputs],
        "arguments": map_leaves(encode, quantization.interface.signature.arguments),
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
            for name, site in quantization.sites.items()
            if name in quantization.plan
        },
        "tracking": [
            name
            for name in quantization.quantized_sites
            if quantization.weight_quantizer(name).tracking
        ],
        "operators": sorted(operators_of(quantization.capture)),
        "metadata": metadata,
        "output_ranges": kept_ranges(model),
    }
    header |= {"arithmetic": quantization.arithmetic} if is_newest else {}
    write_tensors(path, model.state_dict(), header | ({"seal": seals.BLANK} if owner else {}))
    if owner:
        seals.seal(path, owner)


def read_header(path: StrPath) -> CheckpointHeader:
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
        implied = Arithmetic.LEVELS if int(header["checkpoint_version"]) > 1 else Arithmetic.INPUTS
        arithmetic = Arithmetic(header.get("arithmetic", implied))
        return CheckpointHeader(
            tuple(inputs),
            header["arguments"],
            plan,
            metadata,
            operators,
            tracking,
            ranges,
            arithmetic,
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise damaged(path, error) from error


def damaged(path: StrPath, error: Exception) -> InputError:
    return InputError(f"The plan in {path} is damaged ({first_line(error)}). Save the model again.")


def operators_of(captured: Capture) -> set[str]:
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
