"""How a generated C source is called, and what it shows to validation."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Port:
    """An input or an output: one pointer to its elements, in row-major order."""

    #: As the model calls it, and as the C function does.
    name: str
    parameter: str
    shape: tuple[int, ...]
    holds_floats: bool = True
    element: Literal["float", "int64_t"] = "float"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Observation:
    """A quantizer's input, as a view of the bytes that the source passes to QT_OBSERVE.

    Levels have their channels last. The offset and the strides count elements.
    """

    call: str
    is_levels: bool
    bytes: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class CInterface:
    """The function that a source defines, and its ports."""

    function: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    #: In the order in which a run makes them.
    observations: Sequence[Observation] = ()


def header_of(source: Path) -> Path:
    """The header that a written source includes."""
    included = re.search(rb'^#include "(.+)"', source.read_bytes(), re.MULTILINE)
    return source.parent / (included[1].decode() if included else f"{source.stem}.h")
