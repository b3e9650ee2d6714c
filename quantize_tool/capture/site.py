"""A weight that can be quantized, and its uses in a graph."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, fx

from quantize_tool.capture.operators import LayerKind, Role
from quantize_tool.schemes.activations import InputLayout


@dataclass(frozen=True)
class Site:
    """One weight, however many layers or calls share it."""

    name: str
    parameter: str
    #: Every name that a pattern may match: those of all tied layers and of their parameters.
    aliases: tuple[str, ...]
    kind: LayerKind
    shape: tuple[int, ...]
    #: None where one scale serves the whole weight.
    channel_axis: int | None
    #: True if the weight is computed from the parameter, as by weight_norm.
    computed: bool
    is_first: bool
    is_last: bool
    #: True for a table that is indexed by position and not by the input's values.
    is_positional: bool
    #: True for the 1x1 convolution that carries a residual block's input round the block.
    is_shortcut: bool
    #: The calls whose input can be quantized, by call name.
    input_layouts: Mapping[str, InputLayout]
    owner_class: str
    #: True for a table that was never learned, such as a detector's bins. It keeps its values.
    is_fixed: bool = False
    #: True for a fixed table that 8 bits hold exactly.
    fits_int8: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return 1 if self.channel_axis is None else self.shape[self.channel_axis]

    def as_rows(self, weight: Tensor) -> Tensor:
        if self.channel_axis is None:
            return weight.reshape(1, -1)
        return weight.movedim(self.channel_axis, 0).flatten(1)

    def from_rows(self, rows: Tensor) -> Tensor:
        if self.channel_axis is None:
            return rows.reshape(self.shape)
        others = [size for axis, size in enumerate(self.shape) if axis != self.channel_axis]
        return rows.reshape(-1, *others).movedim(0, self.channel_axis)


@dataclass(frozen=True)
class Call:
    """One use of a site in one graph. The weight goes from `root` through views to `operand`."""

    name: str
    site: str
    parameter: str
    role: Role
    node: fx.Node
    root: fx.Node
    operand: fx.Node
