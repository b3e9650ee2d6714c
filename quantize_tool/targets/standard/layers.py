"""Each layer as QuantizeLinear, DequantizeLinear and a Conv or MatMul."""

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize_tool.formats.half_floats import narrowed_bias
from quantize_tool.formats.layers import TAP_SUFFIX, PackedLayer
from quantize_tool.formats.levels import INPUT_LEVELS, Rounding
from quantize_tool.formats.whole_levels import SHORTCUT_SUFFIX
from quantize_tool.lowering.layer_graph import LayerGraph, inputs_of
from quantize_tool.targets.functions import activate, compared, row_steps
from quantize_tool.targets.operators import Operators
from quantize_tool.targets.standard.grids import ByteGrid, Roundings, input_grid, residual_grid
from quantize_tool.targets.standard.streams import Streams
from quantize_tool.targets.standard.weights import (
    Arrays,
    as_floats,
    dequantized,
    float_rows,
    stored_rows,
)

#: For a row that was divided by its own step.
_WHOLE_NUMBERS = ByteGrid(1.0, 128)
#: A few nodes with their constants.
_NODE_BYTES = 170


def write(graph: LayerGraph) -> list[dict[str, Any]]:
    """Returns the table of layers, which docs/runtimes.md describes. It refers to values."""
    return _StandardWriter(graph).run()


def room_to_grow(table: list[dict[str, Any]]) -> int:
    """The bytes that fitting may add to a file with this table, although no width changes.

    A rounding may be added, and a channel that fades or changes its sign takes another alphabet.
    """
    return sum(
        _NODE_BYTES + (_NODE_BYTES + entry["weight_shape"][0]) * ("choice" not in entry["arrays"])
        for entry in table
        if entry["kind"].startswith("Conv")
    )


class _StandardWriter:
    def __init__(self, graph: LayerGraph) -> None:
        self._graph, self._op, self._plan = graph, Operators(graph), Roundings(graph)
        self._streams = Streams(self._op, [layer for _, layer in graph.steps(PackedLayer)])
        self._on_grid: dict[ir.Value, tuple[ByteGrid, ir.Value]] = {}

    def run(self) -> list[dict[str, Any]]:
        table, grids = [], self._plan.values
        for node in self._op.visit():
            for place, value in enumerate(node.inputs):
                if value is not None and value in grids:
                    node.replace_input_with(place, self._rounded(value, grids[value]))
            if isinstance(layer := self._graph.step(node), PackedLayer):
                operands = inputs_of(node)
                result, arrays = self._layer(layer, *operands)
                entry = _fields(layer) | {"arrays": arrays}
                if share := self._streams.share(layer):
                    entry["in_stream"] = [share.first, share.total]
                if layer.input_kind != "float":
                    entry["input"] = operands[0]
                if layer.name in self._plan.added:
                    span = self._graph.ranges[layer.name]
                    entry["rounds_output"] = [float(f"{end:.5g}") for end in span]
                table.append(entry)
                if node.outputs[0] in grids:
                    grids[result] = grids[node.outputs[0]]
                self._op.replace(node, result)
            elif isinstance(step := self._graph.step(node), Rounding):
                grid = ByteGrid.of(step.quantizer)
                result = self._rounded(inputs_of(node)[0], grid, step.call)
                if node.outputs[0] in grids:
                    grids[result] = grids[node.outputs[0]]
                self._op.replace(node, result)
            elif node.op_type == "AveragePool" and node.attributes.get_int("ceil_mode"):
                self._mend_overhang(node)
        return table

    def _mend_overhang(self, node: ir.Node) -> None:
        """onnxruntime's 8-bit pooling counts what hangs over the edge as padding, if any counts."""
        if not any(node.attributes.get_ints("pads", ())):
            node.attributes["count_include_pad"] = ir.AttrInt64("count_include_pad", 0)
        elif node.attributes.get_int("count_include_pad", 0):
            # With any step between it and the rounding, it stays in float.
            node.replace_input_with(0, self._op("Max", node.inputs[0], np.float32(-np.inf)))

    def _rounded(self, x: ir.Value, grid: ByteGrid, call: str = "") -> ir.Value:
        """`call` names a rounding of the model's own, whose bytes validation has to find."""
        op, constants = self._op, (np.float32(grid.scale), np.uint8(grid.zero_point))
        if (known := self._on_grid.get(x)) and known[0] == grid:
            levels = known[1]
        else:
            levels = op("QuantizeLinear", x, *constants)
            if grid.top < 255:
                levels = op("Clip", levels, np.uint8(0), np.uint8(grid.top))
        value = op("DequantizeLinear", levels, *constants, name=call and f"{call}{TAP_SUFFIX}")
        self._on_grid[value] = grid, levels
        return value

    def _layer(
        self, layer: PackedLayer, x: ir.Value | None = None, residual: ir.Value | None = None
    ) -> tuple[ir.Value, Arrays]:
        if layer.kind == "Embedding" or x is None:
            return float_rows(self._op, layer, self._streams.share(layer), x)
        total, arrays = self._biased_product(layer, x)
        if layer.name in self._plan.sums:
            total = self._rounded(total, self._plan.sums[layer.name])
        if residual is not None and (grid := residual_grid(layer)):
            name = f"{layer.name}{SHORTCUT_SUFFIX}"
            total = self._op("Add", total, self._rounded(residual, grid), name=name)
        elif residual is not None:
            total = self._op("Add", total, residual)
        return activate(self._op, layer.activation, total), arrays

    def _biased_product(self, layer: PackedLayer, x: ir.Value) -> tuple[ir.Value, Arrays]:
        assert layer.bias is not None
        op, grid = self._op, input_grid(layer)
        weight, arrays = dequantized(op, layer, self._streams.share(layer))
        arrays["bias"] = stored_rows(op, layer, layer.bias, narrowed_bias)
        bias = as_floats(op, arrays["bias"])
        if layer.thresholds is not None:
            arrays["thresholds"] = op.constant(layer.thresholds)
            x = self._compared(layer, x, arrays["thresholds"])
        if grid is not None:
            x = self._rounded(x, grid, layer.name * layer.is_on_bytes)
            arrays["input_scale"] = op.constant(np.float32(grid.scale))
            step = op("Mul", as_floats(op, arrays["step"]), arrays["input_scale"])
            whole = op("Cast", op("Round", op("Div", bias, step)), to=ir.DataType.INT32)
            bias = op("DequantizeLinear", whole, step, axis=0)
        if layer.kind != "Linear":
            return op.product(layer, x, weight, bias), arrays
        if grid is not None or layer.input_kind == "float":
            return op("Add", op.product(layer, x, weight), bias), arrays
        steps = row_steps(op, x)
        product = op.product(layer, self._rounded(op("Div", x, steps), _WHOLE_NUMBERS), weight)
        return op("Add", op("Mul", product, steps), bias), arrays

    def _compared(self, layer: PackedLayer, x: ir.Value, thresholds: ir.Value) -> ir.Value:
        assert layer.input_scale is not None
        op = self._op
        values = (
            op.constant(np.float32(level - layer.zero_point) * layer.input_scale)
            for level in INPUT_LEVELS[layer.input_kind]
        )
        return compared(op, layer, x, thresholds, *values)


def _fields(layer: PackedLayer) -> dict[str, Any]:
    """Those that are no arrays, and differ from their defaults."""
    values = {field: getattr(layer, field.name) for field in dataclasses.fields(layer)}
    first = {key: getattr(layer, key) for key in ("name", "kind", "encoding", "weight_shape")}
    return first | {
        field.name: value
        for field, value in values.items()
        if isinstance(value, str | int | float | tuple) and value != field.default
    }
