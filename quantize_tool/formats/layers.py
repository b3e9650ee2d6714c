"""A quantized layer as plain arrays: what one node of an exported file holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from quantize_tool.formats.levels import (
    INPUT_LEVELS,
    LEVELS_VERSION,
    Attributes,
    Pooling,
    Quantizer,
)
from quantize_tool.formats.levels import Floats as Floats
from quantize_tool.formats.levels import InputKind as InputKind
from quantize_tool.formats.packing import unpack
from quantize_tool.formats.transformer import TRANSFORMER_VERSION
from quantize_tool.formats.weight_formats import WEIGHT_FORMATS, Encoding, WeightFormat

#: The newest. A node has the lowest version that can describe it, and a file its nodes' highest.
FORMAT_VERSION = 2
#: Later formats add node types and change none, so the opset version of our domains stays.
DOMAIN_VERSION = 1
#: The first opset with Gelu. onnxruntime 1.20 reads it.
OPSET = 20
#: Nodes that the kernel library runs when it is registered.
KERNEL_DOMAIN = "quantize_tool"
#: Nodes that always run as their function of standard operators.
STANDARD_DOMAIN = "quantize_tool.standard"
#: Ends the name of an Identity node in front of an input quantizer that has no node of its own.
TAP_SUFFIX = "#input"
#: A node's inputs by position. One that a layer does not have is the empty name.
#: A layer that gives levels has one more, the scale or the thresholds of their quantizer.
NODE_INPUTS = (
    "x",
    "packed",
    "positive_scale",
    "negative_scale",
    "bias",
    "input_scale",
    "thresholds",
    "residual",
)
#: The arrays that have one row for each output channel.
_ROW_ARRAYS = NODE_INPUTS[1:5]

LayerKind = Literal["Linear", "Conv1d", "Conv2d", "Conv3d", "Embedding", "Weight"]
Activation = Literal["none", "relu", "relu6", "gelu", "silu", "hardswish"]


@dataclass(frozen=True, eq=False)
class PackedLayer:
    """Codes, scales and fused operations of one layer. docs/formats.md defines every field."""

    name: str
    kind: LayerKind
    encoding: Encoding
    weight_shape: tuple[int, ...]
    packed: NDArray[np.uint8]
    positive_scale: Floats
    negative_scale: Floats
    bias: Floats | None = None
    input_kind: InputKind = "float"
    input_scale: Floats | None = None
    thresholds: Floats | None = None
    zero_point: int = 0
    activation: Activation = "none"
    has_residual: bool = False
    #: With a scale, the residual is rounded like a convolution's int8 input.
    residual_scale: float | None = None
    residual_zero_point: int = 0
    strides: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    group: int = 1
    #: Its input is already levels, and its tensors have their channels last. Only then can it pool,
    #: or give levels as well as floats or in their place.
    takes_levels: bool = False
    pooling: Pooling | None = None
    gives_floats: bool = True
    output: Quantizer | None = None
    #: The names of the Linear layers, of one shape, whose rows it holds in turn.
    merges: tuple[str, ...] = ()

    @property
    def format(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.encoding]

    @property
    def version(self) -> int:
        if self.merges:
            return TRANSFORMER_VERSION
        if self.takes_levels or self.input_kind == "int6" or self.residual_scale:
            return LEVELS_VERSION
        return self.format.version

    @property
    def input_quantizer(self) -> Quantizer:
        return Quantizer(self.input_kind, self.zero_point, self.input_scale, self.thresholds)

    @property
    def residual_quantizer(self) -> Quantizer | None:
        if self.residual_scale is None:
            return None
        return Quantizer("int8", self.residual_zero_point, np.array(self.residual_scale, "f4"))

    def alone(self) -> "PackedLayer":
        """The layer from floats to floats, without what the passes over the graph fused in."""
        activation = "none" if self.activation in ("silu", "hardswish") else self.activation
        return replace(
            self,
            activation=activation,
            takes_levels=False,
            pooling=None,
            gives_floats=True,
            output=None,
        )

    def parts(self) -> list["PackedLayer"]:
        """The layers that it merges, or else itself."""
        if not self.merges:
            return [self]
        count = len(self.merges)
        shape = (self.weight_shape[0] // count, *self.weight_shape[1:])
        rows = {role: np.split(getattr(self, role), count) for role in _ROW_ARRAYS}
        layers = []
        for number, name in enumerate(self.merges):
            own: dict[str, Any] = {role: arrays[number] for role, arrays in rows.items()}
            layers.append(replace(self, name=name, weight_shape=shape, merges=(), **own))
        return layers

    @property
    def op_type(self) -> str:
        """ONNX functions cannot branch on attributes, so each variant has its own name."""
        if self.kind in ("Embedding", "Weight"):
            return f"{self.kind}_{self.encoding}"
        source = "levels" if self.takes_levels else self.input_kind
        words: list[str] = [self.kind, self.encoding, source, self.activation]
        words += ["addint8" if self.residual_scale else "add"] * self.has_residual
        words += ["pool"] * bool(self.pooling)
        words += ["float"] * (self.takes_levels and self.gives_floats)
        return "_".join([*words, self.output.rule] if self.output else words)

    @property
    def signature(self) -> str:
        """What the layer takes and gives."""
        if not self.takes_levels:
            return "FloatsToFloats"
        return (
            f"LevelsTo{'Floats' if not self.output else 'Both' if self.gives_floats else 'Levels'}"
        )

    @property
    def codes(self) -> NDArray[np.int8]:
        """The unpacked codes, in `weight_shape`."""
        length = math.prod(self.weight_shape[1:])
        return unpack(self.packed, length, self.encoding).reshape(self.weight_shape)

    def stored_arrays(self) -> dict[str, NDArray[np.generic]]:
        """The node inputs that are constants in the file, by their name in `NODE_INPUTS`."""
        arrays = {name: getattr(self, name) for name in NODE_INPUTS[1:-1]}
        return {name: array for name, array in arrays.items() if array is not None}

    def attributes(self) -> Attributes:
        found: Attributes = {
            "format_version": self.version,
            "weight_shape": self.weight_shape,
        }
        if self.input_kind != "float":
            found["zero_point"] = self.zero_point
        if self.kind.startswith("Conv"):
            found |= {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}
            found["group"] = self.group
        if self.takes_levels:
            found["input_levels"] = len(INPUT_LEVELS[self.input_kind])
        if self.residual_scale:
            found["residual_scale"] = self.residual_scale
            found["residual_zero_point"] = self.residual_zero_point
        if self.merges:
            found["merges"] = self.merges
        for ending in (self.pooling, self.output):
            found |= ending.attributes() if ending else {}
        return found


def merged(layers: Sequence[PackedLayer]) -> PackedLayer:
    """Linear layers that differ only in their arrays, as one with all their outputs."""
    names, (outputs, inputs) = tuple(layer.name for layer in layers), layers[0].weight_shape
    rows: dict[str, Any] = {
        role: np.concatenate([getattr(layer, role) for layer in layers]) for role in _ROW_ARRAYS
    }
    shape = (len(layers) * outputs, inputs)
    return replace(layers[0], name="+".join(names), weight_shape=shape, merges=names, **rows)
