"""A convolution or a Linear layer as a call of `qt_apply`, and the choice of its inner loop."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantize_tool.targets.c.calls import Argument, CCall, Structs
from quantize_tool.targets.c.pooling import CHANNELS_LAST, Pooling, Window
from quantize_tool.targets.c.program import new_tensor
from quantize_tool.targets.c.tensors import Tensor
from quantize_tool.targets.c.weights import Matrix

#: Unpacking several rows at once may take this much of the arena, or as much as the layer's input.
_FREE_SCRATCH_BYTES = 2048


@dataclass(eq=False)
class Layer:
    """Its tensors are `[images, channels, rows, columns]`. A Linear has a column for each row."""

    #: A row holds a channel's weights by window row, window column and input channel.
    matrix: Matrix
    bias: NDArray[Any] | None
    x: Tensor
    rows: Window
    columns: Window
    groups: int = 1
    name: str = ""
    #: Where x is levels: the one that stands for 0, and their distance or that of each column.
    zero: int = 0
    scale: float = 1
    column_scales: Tensor | None = None
    residual: Tensor | None = None
    #: The same as `scale` and `zero`, where the residual is levels.
    residual_scale: float = 0.0
    residual_zero: int = 0
    activation: str | None = None
    constants: tuple[float, ...] = ()
    pooling: Pooling | None = None
    quantizer: Structs | None = None
    levels: Tensor | None = None

    def __post_init__(self) -> None:
        shape = self.x.shape[0], len(self.matrix.rows), self.rows.outputs, self.columns.outputs
        self.y = new_tensor(shape, CHANNELS_LAST)

    @property
    def _takes_levels(self) -> bool:
        return self.x.buffer.element != "float"

    def _runs(self) -> tuple[int, bool]:
        """The distance between the inputs of a run, and whether a window's row is one run."""
        inputs, (_, channel, _, column) = self.x.shape[1] // self.groups, self.x.strides
        tap = column * self.columns.dilation
        if inputs == 1:
            return tap if self.columns.taps > 1 else 1, True
        return channel, tap == inputs * channel

    def _scratch_bytes(self, lanes: int) -> int:
        has_codes = self.matrix.encoding is not None
        return int(
            self.matrix.rows.shape[1] * (lanes if self._takes_levels else 4 * lanes + has_codes)
        )

    def _inner_loop(self) -> tuple[str, int]:
        """A function of sums.c, and its number of lanes."""
        by_sign = self._takes_levels and self.matrix.has_two_scales
        lanes, outputs = 2 if by_sign else 4, len(self.matrix.rows) // self.groups
        room = max(_FREE_SCRATCH_BYTES, self.x.size * self.x.buffer.element_bytes)
        shares_inputs = outputs > 1 if self.groups == 1 else outputs % lanes == 0
        if not shares_inputs or self._scratch_bytes(lanes) > room:
            lanes = 1
        if by_sign:
            return "qt_sum_levels_by_sign", lanes
        if not self._takes_levels:
            return ("qt_sum_floats_4" if lanes > 1 else "qt_sum_floats"), lanes
        return (
            ("qt_sum_levels_4", 4) if lanes > 1 and self._runs()[0] == 1 else ("qt_sum_levels", 1)
        )

    @property
    def scratch_words(self) -> int:
        return -(-self._scratch_bytes(self._inner_loop()[1]) // 4)

    def struct(self) -> Structs:
        (function, lanes), (step, has_long_runs) = self._inner_loop(), self._runs()
        has_bias = self.bias is not None and self.bias.any()
        members: dict[str, Argument] = {
            "weights": self.matrix.members(self.scale),
            "bias": np.asarray(self.bias, np.float32) if has_bias else None,
            "load": "qt_load_codes" if self._takes_levels else "qt_load_floats",
            "sum": function,
            "lanes": lanes,
            "images": self.x.shape[0],
            "group_inputs": self.x.shape[1] // self.groups,
            "group_outputs": len(self.matrix.rows) // self.groups,
            "rows": self.rows,
            "columns": self.columns,
            "input": self.x.strides,
            "residual": self.residual.strides if self.residual else (0, 0, 0, 0),
            "step": step,
            "has_long_runs": int(has_long_runs),
            "zero": self.zero,
            "residual_scale": self.residual_scale,
            "residual_zero": self.residual_zero,
            "activation": self.activation,
            "constants": (*self.constants, 0.0, 0.0)[:2],
            "pooling": self.pooling.struct() if self.pooling else None,
            "quantizer": self.quantizer,
        }
        return Structs("qt_layer", [members])

    def call(self) -> CCall:
        results = [self.y, *([self.levels] if self.levels else [])]
        tensors = self.y, self.levels, self.x, self.column_scales, self.residual
        arguments = self.struct(), *tensors, new_tensor([self.scratch_words])
        is_free = self.residual and self.residual.buffer is not self.x.buffer and not self.pooling
        overwritable = [self.residual] if self.residual and is_free else []
        return CCall("qt_apply", arguments, results, results, overwritable, self.name)


def linear(matrix: Matrix, bias: NDArray[Any] | None, rows: Tensor) -> Layer:
    """The layer that takes `[rows, channels]`."""
    count = rows.shape[0]
    return Layer(matrix, bias, rows_as_image(rows), Window(1, 1), Window(count, count))


def rows_as_image(rows: Tensor) -> Tensor:
    return rows.moved(1, 0).with_axes(1).with_axes(0)


def channels_innermost(weight: NDArray[Any]) -> NDArray[Any]:
    """A convolution's weight, in the order that `Layer` has it."""
    return np.moveaxis(weight, 1, -1)
