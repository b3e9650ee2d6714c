"""The packed layers of a LayerGraph, and the quantizers of their inputs."""

import math
from dataclasses import dataclass

import numpy as np

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import INPUT_LEVELS, Quantizer
from quantize_tool.targets.c.calls import Argument, CCall, Structs, loops
from quantize_tool.targets.c.layers import Layer, channels_innermost, linear, rows_as_image
from quantize_tool.targets.c.operands import Packed
from quantize_tool.targets.c.pooling import as_image, windows
from quantize_tool.targets.c.program import Program, Untranslatable, constant, new_tensor
from quantize_tool.targets.c.tensors import Buffer, Tensor
from quantize_tool.targets.c.weights import Matrix, Weights

#: Those that freezing fuses into a layer: the C function and its constants.
_ACTIVATIONS: dict[str, tuple[str | None, tuple[float, ...]]] = {
    "none": (None, ()),
    "relu": ("qt_relu", ()),
    "relu6": ("qt_clip", (0.0, 6.0)),
    "gelu": ("qt_gelu", ()),
}


def _zero_byte(quantizer: Quantizer) -> int:
    return quantizer.zero_point - INPUT_LEVELS[quantizer.kind][0]


def _highest_byte(quantizer: Quantizer) -> int:
    return INPUT_LEVELS[quantizer.kind][-1] - INPUT_LEVELS[quantizer.kind][0]


@dataclass(frozen=True, eq=False)
class ToLevels:
    """Floats to levels. Both have their channels on the last axis."""

    quantizer: Quantizer
    y: Tensor
    x: Tensor

    def struct(self) -> Structs:
        quantizer, edges = self.quantizer, self.quantizer.thresholds
        members: dict[str, Argument] = {
            "lower": None if edges is None else edges[0],
            "upper": None if edges is None else edges[-1],
            "scale": float(quantizer.array) if edges is None else 0.0,
            "zero": _zero_byte(quantizer),
            "highest": _highest_byte(quantizer),
        }
        return Structs("qt_quantizer", [members])

    def call(self) -> CCall:
        channels = Tensor.dense(Buffer(0), self.x.shape[-1:]).broadcast(self.x.shape)
        nest = loops([self.y, self.x, channels])
        return CCall("qt_quantize", [*nest, self.y, self.x, self.struct()], [self.y])


def _levels(program: Program, layer: PackedLayer, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The levels of `x`, whose channels are last, and each row's scale if it has its own."""
    if layer.input_scale is None:
        program.observe(layer.name, x)
        y, scales = new_tensor(x.shape, element="uint8_t"), new_tensor((*x.shape[:-1], 1))
        arguments = *loops([y, x, scales], -1), y, x, scales
        program.operations.append(CCall("qt_quantize_lines", arguments, [y, scales]))
        return y, scales
    levels = _fixed_levels(program, layer.input_quantizer, x)
    program.observe(layer.name, levels)
    return levels, None


def _fixed_levels(program: Program, quantizer: Quantizer, x: Tensor) -> Tensor:
    key = x, quantizer.kind, quantizer.zero_point, quantizer.array.tobytes()
    if key not in program.levels:
        program.levels[key] = new_tensor(x.shape, element="uint8_t")
        program.operations.append(ToLevels(quantizer, program.levels[key], x))
    return program.levels[key]


def _matrix(layer: PackedLayer) -> Matrix:
    codes = channels_innermost(layer.codes).reshape(layer.weight_shape[0], -1)
    return Matrix(codes, layer.encoding, layer.positive_scale, layer.negative_scale)


def _look_up(program: Program, table: PackedLayer, indices: Tensor) -> Tensor:
    length, flat = table.weight_shape[1], program.reshape(indices, [indices.size])
    if flat.size > 1 and flat.strides != (1,):
        flat = program.copy(flat, new_tensor(flat.shape))
    y, codes = new_tensor((*indices.shape, length)), new_tensor([length], element="uint8_t")
    arguments = Structs("qt_matrix", [_matrix(table).members()]), y, flat, flat.size, codes
    program.operations.append(CCall("qt_look_up", arguments, [y], comment=table.name))
    return y


def add_layer(program: Program, packed: PackedLayer, *operands: Tensor) -> Tensor | Packed:
    """`operands` are the layer's input and its residual, where it has them."""
    if packed.kind == "Weight":
        rows = constant(np.arange(packed.weight_shape[0]))
        return Packed(Weights.of_layer(packed), lambda: _look_up(program, packed, rows))
    x, *residuals = operands
    if packed.kind == "Embedding":
        return _look_up(program, packed, x)
    axis, scales = -1 if packed.kind == "Linear" else 1, None
    if packed.input_kind != "float":
        levels, scales = _levels(program, packed, x.moved(axis, -1))
        x = levels.moved(-1, axis)
    if packed.kind == "Linear":
        count, channels = math.prod(x.shape[:-1]), packed.weight_shape[0]
        layer = linear(_matrix(packed), packed.bias, program.reshape(x, (count, x.shape[-1])))
        residuals = [rows_as_image(program.reshape(r, (count, channels))) for r in residuals]
        y = Tensor.dense(layer.y.buffer, (*x.shape[:-1], channels))
    else:
        taps = packed.weight_shape[2:]
        both = windows(x.shape[2:], taps, packed.strides, packed.pads, packed.dilations)
        layer = Layer(_matrix(packed), packed.bias, as_image(x), *both, packed.group)
        y = layer.y if x.ndim == 4 else layer.y.at(2, 0)
    if quantizer := packed.residual_quantizer:
        residuals = [_fixed_levels(program, quantizer, residuals[0].moved(1, -1)).moved(-1, 1)]
        layer.residual_scale, layer.residual_zero = float(quantizer.array), _zero_byte(quantizer)
    layer.name, layer.residual = packed.name, as_image(residuals[0]) if residuals else None
    layer.activation, layer.constants = _ACTIVATIONS[packed.activation]
    if packed.input_kind != "float":
        layer.zero, layer.column_scales = _zero_byte(packed.input_quantizer), scales
        layer.scale = 1 if packed.input_scale is None else float(packed.input_scale)
        reach = max(layer.zero, _highest_byte(packed.input_quantizer) - layer.zero)
        if reach * int(np.abs(layer.matrix.rows).sum(1, dtype=np.int64).max()) >= 2**31:
            raise Untranslatable("its sums could overflow 32 bits; give it float activations")
    program.operations.append(layer)
    return y
