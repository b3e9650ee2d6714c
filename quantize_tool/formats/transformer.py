"""The two float nodes between a transformer's Linear layers."""

from dataclasses import dataclass

from quantize_tool.formats.levels import Attributes
from quantize_tool.formats.versions import TRANSFORMER_VERSION

OPERANDS = ("query", "key", "value")
#: The Transposes that make `[batch, heads, tokens, size]` of itself, and of tokens before heads.
HEADS_FIRST: tuple[int, ...] = (0, 1, 2, 3)
TOKENS_FIRST: tuple[int, ...] = (0, 2, 1, 3)


@dataclass(frozen=True)
class Heads:
    """Some heads of a tensor that a Transpose by `perm` makes `[batch, heads, tokens, size]`."""

    perm: tuple[int, ...]
    first: int
    end: int


@dataclass(frozen=True)
class Attention:
    """softmax(scale · query · keyᵀ + mask) · value, then a Transpose by `output_perm`."""

    operands: tuple[Heads, ...]
    output_perm: tuple[int, ...]
    scale: float
    is_masked: bool
    #: A row of the softmax that is NaN, as when every key is masked, becomes 0.
    is_guarded: bool

    @property
    def op_type(self) -> str:
        return "Attention" + "_masked" * self.is_masked + "_guarded" * self.is_guarded

    def attributes(self) -> Attributes:
        found: Attributes = {"format_version": TRANSFORMER_VERSION, "scale": self.scale}
        for name, heads in zip(OPERANDS, self.operands, strict=True):
            found |= {f"{name}_perm": heads.perm, f"{name}_heads": (heads.first, heads.end)}
        return found | {"output_perm": self.output_perm}


@dataclass(frozen=True)
class LayerNorm:
    """ONNX's LayerNormalization over the last axis, with a gain and a bias."""

    epsilon: float
    op_type = "LayerNorm"

    def attributes(self) -> Attributes:
        return {"format_version": TRANSFORMER_VERSION, "epsilon": self.epsilon}
