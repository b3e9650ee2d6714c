"""A quantized layer as plain arrays: what one node of an exported file holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from quantize_tool.formats.codecs.codec import Bytes, Codes
from quantize_tool.formats.levels import (
    BYTE_KINDS,
    INPUT_LEVELS,
    Attributes,
    Floats,
    InputKind,
    PoolWindow,
    Quantizer,
)
from quantize_tool.formats.packed_weight import PackedWeight
from quantize_tool.formats.versions import (
    BYTES_VERSION,
    DECODER_VERSION,
    HALF_FLOATS_VERSION,
    LEVELS_VERSION,
    TRANSFORMER_VERSION,
)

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
#: The type of the node from bytes to floats.
DEQUANTIZE = "Dequantize_bytes"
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
#: How far a bias in 16 bits may be from the model's, as a share of the largest in its layer.
BIAS_NOISE = 2e-6
#: Ends the type of a node whose function reads only the first of its two equal scales.
ONE_SCALE_SUFFIX = "_onescale"
#: In the function of a layer that takes floats, the name of the quantized input.
QUANTIZED_INPUT = "q"

LayerKind = Literal["Linear", "Conv1d", "Conv2d", "Conv3d", "Embedding", "Weight"]
Activation = Literal["none", "relu", "relu6", "gelu", "silu", "hardswish"]


@dataclass(frozen=True, eq=False)
class PackedLayer:
    """A weight, and the arithmetic fused round it. docs/formats.md defines every field."""

    name: str
    kind: LayerKind
    weight: PackedWeight
    bias: Floats | None = None
    input_kind: InputKind = "float"
    input_scale: Floats | None = None
    thresholds: Floats | None = None
    zero_point: int = 0
    activation: Activation = "none"
    has_residual: bool = False
    #: With a scale, the residual is rounded like a convolution's int8 input, or is bytes.
    residual_scale: float | None = None
    residual_zero_point: int = 0
    #: What a code above zero and one below count as, in a layer that adds up whole numbers.
    factors: tuple[int, ...] = ()
    #: With a scale, the sum is rounded to bytes before the residual or the activation.
    sum_scale: float | None = None
    sum_zero_point: int = 0
    strides: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    group: int = 1
    #: Its input is already levels, and its tensors have their channels last. Only then can it pool,
    #: or give levels as well as floats or in their place.
    takes_levels: bool = False
    pooling: PoolWindow | None = None
    gives_floats: bool = True
    output: Quantizer | None = None
    #: The names of the Linear layers whose rows it holds in turn.
    merges: tuple[str, ...] = ()
    #: How many rows each has, unless all have as many.
    merged_rows: tuple[int, ...] = ()

    # What `read_layers` documents of the weight.
    @property
    def encoding(self) -> str:
        return self.weight.codec.name

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def codes(self) -> Codes:
        return self.weight.codes

    @property
    def packed(self) -> Bytes:
        return self.weight.packed

    @property
    def positive_scale(self) -> Floats:
        return self.weight.positive_scale

    @property
    def negative_scale(self) -> Floats:
        return self.weight.negative_scale

    @property
    def version(self) -> int:
        """The lowest version of the format that has everything the layer uses."""
        has_levels = self.takes_levels or self.input_kind == "int6" or bool(self.residual_scale)
        merges = DECODER_VERSION if self.merged_rows else TRANSFORMER_VERSION * bool(self.merges)
        on_bytes = BYTES_VERSION * self.is_on_bytes
        return max(self.weight.codec.version, LEVELS_VERSION * has_levels, merges, on_bytes)

    @property
    def is_on_bytes(self) -> bool:
        return self.input_kind in BYTE_KINDS

    @property
    def takes_half_floats(self) -> bool:
        return self.version >= HALF_FLOATS_VERSION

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
        bare = self
        if self.sum_scale:
            activation = "none"
            bare = replace(self, has_residual=False, residual_scale=None, sum_scale=None)
        return replace(
            bare,
            activation=activation,
            factors=(),
            takes_levels=False,
            pooling=None,
            gives_floats=True,
            output=None,
        )

    def parts(self) -> list["PackedLayer"]:
        """The layers that it merges, or else itself."""
        if not self.merges:
            return [self]
        assert self.bias is not None
        cuts = np.cumsum(self.merged_rows[:-1]) if self.merged_rows else len(self.merges)
        arrays = (np.split(x, cuts) for x in (self.bias, *self.weight.unpacked()))
        codec, single = self.weight.codec, replace(self, merges=(), merged_rows=())
        return [
            replace(single, name=name, weight=PackedWeight.of(codec, *own), bias=bias)
            for name, bias, *own in zip(self.merges, *arrays, strict=True)
        ]

    @property
    def op_type(self) -> str:
        """The name of its variant. An ONNX function cannot branch on attributes."""
        if self.kind in ("Embedding", "Weight"):
            return f"{self.kind}_{self.encoding}"
        taken = "bytes" if self.is_on_bytes else "levels"
        source = taken if self.takes_levels else self.input_kind
        words: list[str] = [self.kind, self.encoding, source, self.activation]
        words += [
            "addint8" if self.residual_scale and not self.is_on_bytes else "add"
        ] * self.has_residual
        words += ["pool"] * bool(self.pooling)
        words += ["float"] * (self.takes_levels and self.gives_floats)
        return "_".join([*words, self.output.rule] if self.output else words)

    @property
    def signature(self) -> str:
        """What the layer takes and gives."""
        if not self.takes_levels:
            return "FloatsToFloats"
        if self.is_on_bytes:
            return "BytesToBytes" if self.output else "BytesToFloats"
        return (
            f"LevelsTo{'Floats' if not self.output else 'Both' if self.gives_floats else 'Levels'}"
        )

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
        if self.takes_levels or self.is_on_bytes:
            found["input_levels"] = len(INPUT_LEVELS[self.input_kind])
        if self.factors:
            found["factors"] = self.factors
        if self.sum_scale:
            found |= {"sum_scale": self.sum_scale, "sum_zero_point": self.sum_zero_point}
        if self.residual_scale:
            found["residual_scale"] = self.residual_scale
            found["residual_zero_point"] = self.residual_zero_point
        if self.merges:
            found["merges"] = self.merges
        if self.merged_rows:
            found["merged_rows"] = self.merged_rows
        for ending in (self.pooling, self.output):
            found |= ending.attributes() if ending else {}
        return found


def merged(layers: Sequence[PackedLayer]) -> PackedLayer:
    """Linear layers that differ only in their arrays, as one with all their outputs."""
    names, codec = tuple(layer.name for layer in layers), layers[0].weight.codec
    arrays = zip(*((layer.bias, *layer.weight.unpacked()) for layer in layers), strict=True)
    bias, *own = map(np.concatenate, arrays)
    weight = PackedWeight.of(codec, *own)
    rows = tuple(layer.weight_shape[0] for layer in layers)
    whole = replace(layers[0], name="+".join(names), weight=weight, bias=bias, merges=names)
    return replace(whole, merged_rows=rows) if len(set(rows)) > 1 else whole
