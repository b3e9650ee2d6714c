"""Sliding windows, and pooling. A sequence is taken as an image of one row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantize_tool.targets.c.calls import Argument, CCall, Structs
from quantize_tool.targets.c.operands import Operands, Translation
from quantize_tool.targets.c.program import Program, Untranslatable, new_tensor
from quantize_tool.targets.c.tensors import Tensor

CHANNELS_LAST = (0, 2, 3, 1)


class Window(NamedTuple):
    """A `qt_window`."""

    inputs: int
    outputs: int
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


def windows(
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    rounds_up: bool = False,
) -> tuple[Window, Window]:
    """Those of the rows and of the columns, from ONNX's attributes."""
    if (rank := len(sizes)) > 2:
        raise Untranslatable(f"it slides over {rank} axes, and the C operators over 1 or 2")
    found, pads = [Window(1, 1)], pads or [0] * 2 * rank
    for axis, size in enumerate(sizes):
        stride, dilation = (strides or [1] * rank)[axis], (dilations or [1] * rank)[axis]
        room = size + pads[axis] + pads[rank + axis] - dilation * (taps[axis] - 1) - 1
        outputs = room // stride + 1
        # A last, partial window counts only if it starts before the padding at the end.
        outputs += rounds_up and room % stride > 0 and outputs * stride < size + pads[axis]
        found.append(Window(size, outputs, taps[axis], stride, pads[axis], dilation))
    return found[-2], found[-1]


def as_image(x: Tensor) -> Tensor:
    return x.with_axes(2, 4 - x.ndim)


@dataclass(frozen=True)
class Pooling:
    rows: Window
    columns: Window
    #: For a mean, the windows whose taps it divides by. None for a maximum.
    counted: tuple[Window, Window] | None

    @staticmethod
    def over_all(height: int, width: int, is_mean: bool) -> "Pooling":
        both = Window(height, 1, height), Window(width, 1, width)
        return Pooling(*both, both if is_mean else None)

    def struct(self) -> Structs:
        counted = self.counted and Structs("qt_window", self.counted)
        members: dict[str, Argument] = {"rows": self.rows, "columns": self.columns}
        return Structs("qt_pooling", [members | {"counted": counted}])


@dataclass(frozen=True, eq=False)
class Pool:
    pooling: Pooling
    y: Tensor
    x: Tensor

    def call(self) -> CCall:
        steps = Structs("qt_steps", [self.x.strides])
        return CCall(
            "qt_pool", [self.pooling.struct(), self.y, self.x, steps, *self.x.shape[:2]], [self.y]
        )


def pool(program: Program, x: Tensor, pooling: Pooling) -> Tensor:
    y = new_tensor((*x.shape[:2], pooling.rows.outputs, pooling.columns.outputs), CHANNELS_LAST)
    program.operations.append(Pool(pooling, y, x))
    return y


def explicit_pads(node: Operands) -> Sequence[int]:
    if node.attribute("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise Untranslatable("its padding is not given in numbers")
    pads: Sequence[int] = node.attribute("pads", ())
    return pads


def _pool(node: Operands) -> Tensor:
    x, pads = node.tensor(), explicit_pads(node)
    taps, strides, dilations = (
        node.attribute(n, ()) for n in ("kernel_shape", "strides", "dilations")
    )
    counted = both = windows(
        x.shape[2:], taps, strides, pads, dilations, bool(node.attribute("ceil_mode"))
    )
    if node.attribute("count_include_pad") and pads:
        padded = [size + sum(pads[axis :: len(taps)]) for axis, size in enumerate(x.shape[2:])]
        counted = windows(padded, taps, strides, (), dilations)
    is_mean = node.node.op_type == "AveragePool"
    y = pool(node.program, as_image(x), Pooling(*both, counted if is_mean else None))
    return y if x.ndim == 4 else y.at(2, 0)


TRANSLATIONS: dict[str, Translation] = {"MaxPool": _pool, "AveragePool": _pool}
