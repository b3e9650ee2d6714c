"""Which layers the kernel library should run: a fixed rule on shapes.

A convolution goes to the library if it is estimated to take fewer cycles there than as its ONNX
function. The constants describe the AVX2 kernels; docs/kernels.md says how they work.
"""

import math

import numpy as np

from quantize_tool.formats.layers import InputKind, PackedLayer
from quantize_tool.lowering.geometry import output_shape

# With a float input, a narrower or shallower Linear spends longer on tables than it saves.
_MIN_LINEAR_OUTPUTS = 64
_MIN_LINEAR_INPUTS = 16

#: The estimates are rough, so a near tie goes to onnxruntime.
_LEAST_GAIN = 1.08

_LANES: dict[InputKind, int] = {"float": 16, "int8": 32, "ternary": 64, "binary": 64}
_MIN_FOLD_DEPTH = 24
_TABLE_STEP = 4

# Cycles in the kernel.
_LOOKUP = 1.6
_BUILD_TABLE = 90
_CALL = 12000
#: For each element of the input and the output. It includes the change of layout that
#: onnxruntime's own convolutions before and after ours then need.
_MOVE_ELEMENT = 1.3

# Cycles in the function.
_MULTIPLY_ADD = 1 / 16
_QUANTIZE_ELEMENT: dict[InputKind, float] = {"float": 0, "int8": 2, "ternary": 7, "binary": 3}
#: Standard operators that quantize also force onnxruntime to change the layout.
_CHANGE_LAYOUT = 0.6
_QUANTIZE_CALLS = 14000


def uses_kernel(layer: PackedLayer, input_shape: tuple[int, ...]) -> bool:
    """`input_shape` is the layer's input for the example, whose batch size must not matter."""
    if layer.encoding not in ("binary", "ternary"):
        return False
    if layer.kind == "Linear":
        outputs, inputs = layer.weight_shape
        is_wide = outputs >= _MIN_LINEAR_OUTPUTS and inputs >= _MIN_LINEAR_INPUTS
        return is_wide or layer.input_kind != "float"
    if layer.kind in ("Conv1d", "Conv2d"):
        image = input_shape[2:]
        return _LEAST_GAIN * _kernel_cycles(layer, image) < _function_cycles(layer, image)
    return False


def _kernel_cycles(layer: PackedLayer, image: tuple[int, ...]) -> float:
    outputs, channels, *window = layer.weight_shape
    depth = channels * math.prod(window)
    axis = 0 if window[0] > 1 else -1
    can_fold = layer.strides[axis] == 1 and depth // window[axis] >= _MIN_FOLD_DEPTH
    folds = window[axis] if can_fold else 1

    # Integer lanes take unequal scales as two sets of one-bit weights.
    is_split = layer.input_kind != "float" and not np.array_equal(
        layer.positive_scale, layer.negative_scale
    )
    per_table = 5 if is_split or layer.encoding == "binary" else 3
    tables = _TABLE_STEP * math.ceil(depth / folds / per_table / _TABLE_STEP) * (1 + is_split)
    per_tile = tables * (layer.group * _BUILD_TABLE + outputs * folds * _LOOKUP)

    *rows, columns = _output_size(layer, image)
    # Rows lie end to end, with a margin between them that is computed and dropped.
    margin = (window[-1] - 1) * layer.dilations[-1] - min(
        layer.pads[len(image) - 1], layer.pads[-1]
    )
    pitch = columns + max(math.ceil(margin / layer.strides[-1]), 0)
    positions = (math.prod(rows) - 1) * pitch + columns
    tiles = math.ceil(positions / _LANES[layer.input_kind])
    return _CALL + tiles * per_tile + _MOVE_ELEMENT * sum(_elements(layer, image))


def _function_cycles(layer: PackedLayer, image: tuple[int, ...]) -> float:
    inputs, outputs = _elements(layer, image)
    _, channels, *window = layer.weight_shape
    # onnxruntime skips the taps that fall on padding, which on a tiny image is most of them.
    taps = math.prod(map(min, window, image))
    cycles = outputs * channels * taps * _MULTIPLY_ADD
    if layer.input_kind != "float":
        cycles += _QUANTIZE_CALLS + inputs * _QUANTIZE_ELEMENT[layer.input_kind]
        cycles += (inputs + outputs) * _CHANGE_LAYOUT
    return cycles


def _elements(layer: PackedLayer, image: tuple[int, ...]) -> tuple[int, int]:
    """In one sample's input and output."""
    outputs, channels = layer.weight_shape[:2]
    return (
        channels * layer.group * math.prod(image),
        outputs * math.prod(_output_size(layer, image)),
    )


def _output_size(layer: PackedLayer, image: tuple[int, ...]) -> list[int]:
    return output_shape(layer, (1, 0, *image))[2:]
