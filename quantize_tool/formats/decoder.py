"""The float nodes between the Linear layers of a decoder that has a cache."""

from dataclasses import dataclass
from typing import Literal

from quantize_tool.formats.levels import Attributes
from quantize_tool.formats.transformer import OPERANDS
from quantize_tool.formats.versions import DECODER_VERSION

#: A CachedAttention's inputs that hold the cache. Its outputs after the first hold the longer one.
PASTS = ("past_key", "past_value")


@dataclass(frozen=True)
class CachedAttention:
    """Append keys and values to a cache, and attend to all of it.

    The query, key and value are `[batch, tokens, columns]`, with their heads side by side.
    """

    #: Of the query, and of the key and the value. Successive queries share a key.
    heads: tuple[int, int]
    size: int
    #: The first column of the query, the key and the value, so that one tensor can be all three.
    starts: tuple[int, ...]
    scale: float
    is_masked: bool
    is_guarded: bool
    #: The two halves of each query and new key are rotated into each other.
    is_rotary: bool

    outputs = ("y", "present_key", "present_value")

    @property
    def inputs(self) -> list[str]:
        return [*OPERANDS, *PASTS, *["mask"] * self.is_masked, *["cos", "sin"] * self.is_rotary]

    @property
    def op_type(self) -> str:
        words = "_masked" * self.is_masked, "_guarded" * self.is_guarded, "_rotary" * self.is_rotary
        return "CachedAttention" + "".join(words)

    def attributes(self) -> Attributes:
        sizes: Attributes = {"heads": self.heads, "size": self.size, "starts": self.starts}
        return {"format_version": DECODER_VERSION, "scale": self.scale, **sizes}


@dataclass(frozen=True)
class RmsNorm:
    """x / sqrt(mean(x²) + epsilon) · gain, over the last axis."""

    epsilon: float

    op_type, inputs, outputs = "RmsNorm", ("x", "gain"), ("y",)

    def attributes(self) -> Attributes:
        return {"format_version": DECODER_VERSION, "epsilon": self.epsilon}


@dataclass(frozen=True)
class Gate:
    """The first half of each row, activated, times the second."""

    activation: Literal["silu", "gelutanh"]

    inputs, outputs = ("x",), ("y",)

    @property
    def op_type(self) -> str:
        return f"Gate_{self.activation}"

    def attributes(self) -> Attributes:
        return {"format_version": DECODER_VERSION}


DecoderStep = CachedAttention | RmsNorm | Gate
