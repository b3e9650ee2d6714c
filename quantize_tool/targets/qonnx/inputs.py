"""A layer's input as whole levels, in the form that FINN and hls4ml both read rightly."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from quantize_tool.formats.layers import TAP_SUFFIX, PackedLayer
from quantize_tool.formats.levels import INPUT_LEVELS
from quantize_tool.lowering.layer_graph import inputs_of, made_by
from quantize_tool.targets.operators import Operators
from quantize_tool.targets.qonnx.nodes import affine, quant, scaled

_AFFINE = ("BatchNormalization", "Add", "Sub", "Mul", "Div")
#: Added to ±1, it changes nothing. FINN drops so small a shift, and hls4ml keeps it.
_NEXT_TO_NOTHING = 1e-30


class Levels(NamedTuple):
    """The model's value is `unit * (value + offset)`."""

    value: ir.Value
    unit: float
    offset: int = 0


def is_padded(node: ir.Node) -> bool:
    return any(node.attributes.get_ints("pads", ()))


class Inputs:
    """Quantizes each value once, as near to the layer that gave it as possible.

    FINN makes a circuit only of steps between whole numbers, and it can fold only scales and shifts
    into a quantizer. So a quantizer goes in front of pooling, and takes the place of a ReLU.
    """

    def __init__(self, op: Operators) -> None:
        self._op = op
        self._made: dict[tuple[Any, ...], ir.Value] = {}
        #: By the result of a ReLU or a ReLU6, its input and its ceiling.
        self.rectified: dict[ir.Value, tuple[ir.Value, float]] = {}
        #: The outputs of layers whose gains are all well above zero.
        self.rising: set[ir.Value] = set()

    def levels(self, layer: PackedLayer, x: ir.Value, last: bool) -> Levels:
        """`last` is whether x has its channels on another axis than 1."""
        assert layer.input_scale is not None
        op, scale = self._op, float(layer.input_scale)
        q, is_bit = self._quantized(layer, x, last)
        if layer.thresholds is None:
            return Levels(q, scale)
        ones = np.ones(layer.thresholds.shape[1])
        # A border is padded with zeros, so there the level that stands for zero has to be zero.
        lift = -layer.zero_point * any(layer.pads)
        if is_bit or lift:
            q = affine(op, q, ones * (1 + is_bit), lift - is_bit, last)
            q = quant(op, q, range(4) if lift else INPUT_LEVELS["ternary"])
        elif layer.input_kind == "binary" and layer.kind == "Linear":
            # hls4ml turns every binary weight of a MatMul into +1 if a BipolarQuant feeds it.
            q = affine(op, q, ones, _NEXT_TO_NOTHING, last)
        return Levels(q, scale, -layer.zero_point - lift)

    def _quantized(self, layer: PackedLayer, x: ir.Value, last: bool) -> tuple[ir.Value, bool]:
        """The levels, and whether those are 0 and 1 in place of ±1."""
        if (node := x.producer()) and (earlier := _moved_before(node, layer, last)):
            source, *constants = inputs_of(node)
            q, is_bit = self._quantized(earlier, source, last)
            attributes: dict[str, Any] = dict(node.attributes)
            return self._op(node.op_type, q, *constants, **attributes), is_bit
        source = self._unrectified(layer, x)
        # hls4ml folds the scales before a BipolarQuant into one threshold, as if all were positive.
        is_foldable = source in self.rising or not any(made_by(source, name) for name in _AFFINE)
        is_bit = layer.input_kind == "binary" and (any(layer.pads) or not is_foldable)
        rule = layer.input_quantizer
        key = x, rule.kind, rule.zero_point, rule.array.tobytes(), is_bit, last
        if key not in self._made:
            assert layer.input_scale is not None
            levels, gain = INPUT_LEVELS[layer.input_kind], 1 / float(layer.input_scale)
            if layer.thresholds is None:
                levels = range(len(levels)) if layer.zero_point else levels
                source = scaled(self._op, source, x, gain)
            else:
                levels = range(2) if is_bit else levels
                shift = is_bit / 2 - gain * layer.thresholds.mean(0, np.float64)
                source = affine(self._op, source, gain, shift, last)
            self._made[key] = quant(self._op, source, levels, f"{layer.name}{TAP_SUFFIX}")
        return self._made[key], is_bit

    def _unrectified(self, layer: PackedLayer, x: ir.Value) -> ir.Value:
        """Without a ReLU or a ReLU6 that changes no level."""
        source, ceiling = self.rectified.get(x, (x, np.inf))
        edges = layer.thresholds
        if edges is None and layer.zero_point:
            top = len(INPUT_LEVELS[layer.input_kind]) | 1
            edges = np.array([0.5, top - 1.5], "f4") * layer.input_quantizer.array
        return source if edges is not None and 0 < edges.min() <= edges.max() < ceiling else x


def _moved_before(node: ir.Node, layer: PackedLayer, last: bool) -> PackedLayer | None:
    """The layer with the quantizer that does the same in front of the node, if there is one."""
    # hls4ml pads a maximum of unsigned numbers with a large one, so such a maximum takes floats.
    if node.op_type not in ("MaxPool", "Reshape", "Flatten") or is_padded(node):
        return None
    if layer.thresholds is None or (node.op_type == "MaxPool" and not last):
        return layer
    before, after = (list(value.shape or ()) for value in (inputs_of(node)[0], node.outputs[0]))
    if last or len(after) != 2 or len(before) not in (3, 4) or not before[0] == after[0] == 1:
        return None
    if not isinstance(channels := before[1], int):
        return None
    # A flattened image, whose thresholds may still be the same all over each channel.
    edges = layer.thresholds.reshape(len(layer.thresholds), channels, -1)
    return replace(layer, thresholds=edges[..., 0]) if (edges == edges[..., :1]).all() else None
