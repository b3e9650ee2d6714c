"""The levels that a layer's input can have, and the steps that pass them between layers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from quantize_tool.formats.versions import BYTES_VERSION, LEVELS_VERSION

InputKind = Literal["float", "int8", "ternary", "binary", "int6", "uint8", "uint6"]
Floats = NDArray[np.float32]
Attributes = dict[str, int | float | str | tuple[int, ...] | tuple[str, ...]]

#: The byte that NaN is rounded to. It is above every level, so a maximum keeps it.
NAN_BYTE = 255
#: The `perm` of a Transpose.
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

#: Between layers a level is one byte, its distance from the first. The kernels mirror this table.
INPUT_LEVELS: dict[InputKind, range] = {
    "int8": range(-127, 128),
    "int6": range(-32, 32),
    "ternary": range(-1, 2),
    "binary": range(-1, 2, 2),
    "uint8": range(256),
    "uint6": range(64),
}
#: The kinds that are QuantizeLinear's own bytes: with any zero point, and none for NaN.
BYTE_KINDS: tuple[InputKind, ...] = ("uint8", "uint6")


def kind_with(count: int, is_bytes: bool = False) -> InputKind:
    """The kind that has this many levels. Raises KeyError if none does."""
    kinds = (kind for kind in INPUT_LEVELS if (kind in BYTE_KINDS) == is_bytes)
    return {len(INPUT_LEVELS[kind]): kind for kind in kinds}[count]


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Floats to levels: rounded in steps of `scale`, or compared with `thresholds`."""

    kind: InputKind
    zero_point: int = 0
    scale: Floats | None = None
    thresholds: Floats | None = None

    @property
    def rule(self) -> Literal["rounded", "compared", "bytes"]:
        if self.kind in BYTE_KINDS:
            return "bytes"
        return "rounded" if self.thresholds is None else "compared"

    @property
    def array(self) -> Floats:
        """The one constant that the rule needs."""
        array = self.scale if self.thresholds is None else self.thresholds
        assert array is not None
        return array

    def attributes(self) -> Attributes:
        return {"output_levels": len(INPUT_LEVELS[self.kind]), "output_zero_point": self.zero_point}


@dataclass(frozen=True)
class PoolWindow:
    """The window of a 2-D maximum, as in ONNX's MaxPool."""

    pool_shape: tuple[int, ...]
    pool_strides: tuple[int, ...]
    pool_pads: tuple[int, ...]
    ceil_mode: int = 0

    def attributes(self) -> Attributes:
        return dict(vars(self))


@dataclass(frozen=True)
class QuantizeStep:
    """A node from an image of floats to levels with their channels last."""

    quantizer: Quantizer
    from_channels_first: bool

    @property
    def op_type(self) -> str:
        return f"Quantize_{self.quantizer.rule}"

    def attributes(self) -> Attributes:
        perm = TO_CHANNELS_LAST if self.from_channels_first else (0, 1, 2, 3)
        version = BYTES_VERSION if self.quantizer.rule == "bytes" else LEVELS_VERSION
        return {"format_version": version, "perm": perm, **self.quantizer.attributes()}


@dataclass(frozen=True)
class Rounding:
    """Rounds floats to bytes and gives what those stand for. `call` names it in the model."""

    call: str
    quantizer: Quantizer


@dataclass(frozen=True)
class DequantizeStep:
    """The second half of a `Rounding`, from bytes with their channels last."""

    call: str
    quantizer: Quantizer


@dataclass(frozen=True)
class MaxPool:
    """A node that pools floats or levels with their channels last."""

    pooling: PoolWindow
    on_levels: bool = False

    @property
    def op_type(self) -> str:
        return "MaxPool_levels" if self.on_levels else "MaxPool_float"

    def attributes(self) -> Attributes:
        return {"format_version": LEVELS_VERSION} | self.pooling.attributes()


@dataclass(frozen=True)
class ImageMean:
    """A node from floats `[N, H, W, C]` to their means `[N, 1, 1, C]`."""

    op_type = "ImageMean"

    def attributes(self) -> Attributes:
        return {"format_version": LEVELS_VERSION}


#: The nodes without weights between layers that take levels.
LevelStep = QuantizeStep | MaxPool | ImageMean
