"""Which values are rounded to bytes, and to which.

A runtime fuses a convolution into an int8 kernel only if its output is rounded too. Where the next
layer rounds that output anyway, its rounding serves, also through pooling and concatenation. Any
other output gets a rounding of its own, over the range measured on data.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import INPUT_LEVELS, Quantizer, Rounding
from quantize_tool.formats.whole_levels import LEVEL_STEPS, byte_scale
from quantize_tool.graph.byte_roundings import FLOORS
from quantize_tool.lowering.layer_graph import LayerGraph
from quantize_tool.lowering.passes.float_products import FLOAT_PRODUCTS
from quantize_tool.lowering.passes.fusion import activation_after

#: Rounding the data before one of these gives the same as rounding its result.
_MOVES = {"MaxPool", "Relu", "Concat", "Reshape", "Transpose", "Slice", "Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class ByteGrid:
    """The values `scale * (byte - zero_point)`, for bytes up to `top`."""

    scale: float
    zero_point: int
    top: int = 255

    @classmethod
    def of(cls, quantizer: Quantizer) -> "ByteGrid":
        return cls(float(quantizer.array), quantizer.zero_point, INPUT_LEVELS[quantizer.kind][-1])

    @classmethod
    def over(cls, low: float, high: float) -> "ByteGrid":
        low, high = min(low, 0), max(high, 0)
        scale = np.nextafter(np.float32(max(high - low, 1e-6) / 255), np.float32(0))
        return cls(float(scale), round(-low / float(scale)))

    def includes(self, activation: str) -> bool:
        """Whether rounding does the activation's work, so that a runtime can drop that."""
        is_within = activation == "relu" or (activation == "relu6" and 255 * self.scale <= 6)
        return activation == "none" or (is_within and self.zero_point == 0)


def input_grid(layer: PackedLayer) -> ByteGrid | None:
    """None for floats, and for rows that each have their own range.

    8-bit inputs have 255 levels in the model. The 256th byte stays, as a Clip would be a pass of
    its own: a value beyond the range is cut off one level later.
    """
    if (scale := byte_scale(layer)) is None:
        return None
    if layer.is_on_bytes:
        return ByteGrid.of(layer.input_quantizer)
    levels = INPUT_LEVELS[layer.input_kind]
    zero = layer.zero_point - levels[0]
    if layer.thresholds is not None:
        return ByteGrid(float(scale), zero * LEVEL_STEPS)
    if layer.input_kind == "int8":
        return _int8_grid(float(scale), layer.zero_point)
    return ByteGrid(float(scale), zero, len(levels) - 1)


def residual_grid(layer: PackedLayer) -> ByteGrid | None:
    scale = layer.residual_scale
    return None if scale is None else _int8_grid(scale, layer.residual_zero_point)


def _int8_grid(scale: float, zero_point: int) -> ByteGrid:
    return ByteGrid(scale, 0 if zero_point else 128)


class Roundings:
    """The grids of a graph's values, planned before any step is replaced."""

    def __init__(self, graph: LayerGraph) -> None:
        self._graph = graph
        # A rounding before a threshold flips it, and such layers are not fused in any case.
        has_thresholds = any(step.thresholds is not None for _, step in graph.steps(PackedLayer))
        self._ranges = {} if has_thresholds else graph.ranges
        #: Every reader of such a value takes it rounded.
        self.values: dict[ir.Value, ByteGrid] = {}
        #: By layer name, for the sum before a residual or an activation that stays in the graph.
        self.sums: dict[str, ByteGrid] = {}
        #: The layers whose output is rounded for the runtime's sake.
        self.added: list[str] = []
        self._exact = set(graph.model.graph.outputs)
        for node in reversed(graph.nodes):
            for value in node.outputs:
                self._plan(value)
        for value in graph.model.graph.inputs:
            self._plan(value)

    def _fusable(self, node: ir.Node | None) -> PackedLayer | None:
        step = self._graph.step(node)
        return step if isinstance(step, PackedLayer) and step.name in self._ranges else None

    def _plan(self, value: ir.Value) -> None:
        if value.dtype != ir.DataType.FLOAT:
            return
        direct, later, has_residual, has_other = self._readers(value)
        wanted, layer = {*direct, *later}, self._fusable(value.producer())
        # An 8-bit input's range was measured on this very value, so it suits any reader.
        own = next((grid for grid in direct if grid.top == 255), None)
        if value in self._exact:
            grid = None
        elif len(wanted) == 1 and not has_residual and not has_other:
            (grid,) = wanted
        else:
            grid = own if layer or (has_residual and not has_other) else None
        if layer and (layer.has_residual or layer.activation == "gelu"):
            low, high = self._ranges[layer.name]
            floor = -np.inf if layer.has_residual else FLOORS["gelu"]
            self.sums[layer.name] = ByteGrid.over(max(low, floor), high)
            self.added.append(layer.name)
        elif layer and value not in self._exact:
            if grid is None or (grid.zero_point and not grid.includes(layer.activation)):
                grid = self._measured(layer, value)
            if has_residual or has_other or wanted != {grid}:
                self.added.append(layer.name)
        if grid:
            self.values[value] = grid

    def _readers(self, value: ir.Value) -> tuple[list[ByteGrid], list[ByteGrid], bool, bool]:
        """The grids that layers round it to at once and after a move; whether anything else reads.

        Marks the value as exact if it reaches an output, or a product that is meant to be in
        float: between two roundings, onnxruntime would quantize that product's weights.
        """
        direct, later, has_residual, has_other = [], [], False, False
        for node, place in value.uses():
            step = self._graph.step(node)
            if isinstance(step, PackedLayer) and place == 0:
                if step.input_kind == "float":
                    self._exact.add(value)
                if step.thresholds is None and (grid := input_grid(step)):
                    direct.append(grid)
                    continue
            elif isinstance(step, Rounding):
                direct.append(ByteGrid.of(step.quantizer))
                continue
            elif isinstance(step, PackedLayer) and (grid := residual_grid(step)):
                direct.append(grid)
                continue
            elif self._fusable(node):
                has_residual = True
                continue
            elif node.op_type in _MOVES and not node.domain:
                if node.outputs[0] in self._exact:
                    self._exact.add(value)
                if node.outputs[0] in self.values:
                    later.append(self.values[node.outputs[0]])
                    continue
            elif node.op_type in FLOAT_PRODUCTS:
                self._exact.add(value)
            has_other |= node.op_type != "Shape"
        return direct, later, has_residual, has_other

    def _measured(self, layer: PackedLayer, output: ir.Value) -> ByteGrid:
        low, high = self._ranges[layer.name]
        if layer.activation != "none":
            return ByteGrid.over(0, min(high, 6) if layer.activation == "relu6" else high)
        following = activation_after(self._graph, output)
        return ByteGrid.over(max(low, FLOORS[following[0]] if following else low), high)
