"""Which layers the kernel library should run: a fixed rule on shapes.

A convolution with a float input goes to it only if that is estimated to take fewer cycles than
onnxruntime's own. The estimate is for sum tables with AVX2. The library takes dot products instead
where tables would not win by a fifth; docs/kernels.md has both.
"""

import math
from collections.abc import Sequence

from quantize_tool.formats.codecs import narrowest_width
from quantize_tool.formats.codecs.codec import Codec
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.versions import KERNEL_VERSION
from quantize_tool.lowering.geometry import output_shape

# With a float input, a narrower or shallower Linear is too small for sum tables to pay.
_MIN_LINEAR_OUTPUTS = 64
_MIN_LINEAR_INPUTS = 16

#: The estimates are rough, so a near tie goes to onnxruntime.
_LEAST_GAIN = 1.08
#: With AVX-512, a 1x1 layer that gains less by this estimate loses to onnxruntime's own.
_LEAST_POINTWISE_GAIN = 1.35

_LANES = 16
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
#: For each output. Next to our node, onnxruntime adds a residual and activates in further passes.
_LONE_ADD = 3


def layers_on_levels(layers: Sequence[PackedLayer]) -> set[str]:
    """The names of the layers that should take levels.

    A lone convolution gains nothing by that, so it takes floats if version 1 can say so.
    """
    able = [
        layer
        for layer in layers
        if layer.kind == "Conv2d" and layer.input_kind != "float" and _library_runs(layer)
    ]
    is_useful = len(able) > 1 or any(x.version > x.weight.codec.version for x in able)
    return {layer.name for layer in able} if is_useful else set()


def fuses_attention(layers: Sequence[PackedLayer]) -> bool:
    """Whether attention is worth a node of version 2, as it is only beside integer products."""
    return any(layer.kind == "Linear" and layer.input_kind != "float" for layer in layers)


def suits_library(
    layer: PackedLayer, input_shape: tuple[int, ...], follows_kernel: bool = False
) -> bool:
    """Whether the library should run the layer, and not onnxruntime's own operators.

    `input_shape` is the layer's input for the example, whose batch size must not matter.
    `follows_kernel` says that the library computes its input or its residual.
    """
    if layer.kind not in ("Linear", "Conv1d", "Conv2d") or not _library_runs(layer):
        return False
    if layer.takes_levels or layer.input_kind == "int8":
        return True
    codec = _codec_in_library(layer)
    if codec.name == "int8" or layer.input_kind == "int6" or layer.is_on_bytes:
        return False
    if layer.input_kind != "float":
        return True
    if layer.weight.is_stream and codec.top > 1:
        return False  # Only sum tables beat float products.
    if layer.kind == "Linear":
        outputs, inputs = layer.weight_shape
        return outputs >= _MIN_LINEAR_OUTPUTS and inputs >= _MIN_LINEAR_INPUTS
    image = input_shape[2:]
    _, channels, *window = layer.weight_shape
    output = output_shape(layer, (1, *input_shape[1:]))
    # onnxruntime skips the taps that fall on padding, which on a tiny image is most of them.
    per_output = channels * math.prod(map(min, window, image)) * _MULTIPLY_ADD
    if follows_kernel and layer.has_residual:
        per_output += _LONE_ADD
    is_lone_pointwise = max(window) == 1 and not follows_kernel
    least_gain = _LEAST_POINTWISE_GAIN if is_lone_pointwise else _LEAST_GAIN
    return least_gain * _table_cycles(layer, image, output[2:]) < per_output * math.prod(output)


def suits_single_rows(layer: PackedLayer) -> bool:
    """Whether the library can run a Linear on floats. A decoder gains by any packed weight."""
    if (layer.kind, layer.input_kind) != ("Linear", "float") or not _library_runs(layer):
        return False
    return _codec_in_library(layer).name != "int8" or not layer.weight.has_two_scales


def _codec_in_library(layer: PackedLayer) -> Codec:
    """The library decodes a stream at load, into the narrowest width."""
    return narrowest_width(layer.codes) if layer.weight.is_stream else layer.weight.codec


def _library_runs(layer: PackedLayer) -> bool:
    """Whether the library knows the layer's version, and its sums stay within 32 bits."""
    longest = min(1 << 21, (1 << 23) // (_codec_in_library(layer).top + 1))
    return layer.version <= KERNEL_VERSION and layer.weight.row_length <= longest


def _table_cycles(layer: PackedLayer, image: Sequence[int], output_image: Sequence[int]) -> float:
    """Estimate a convolution's cycles on sum tables, for one image.

    Wider weights count as ternary, so that a choice of widths moves no layer to float memory.
    """
    outputs, channels, *window = layer.weight_shape
    depth = channels * math.prod(window)
    axis = 0 if window[0] > 1 else -1
    can_fold = layer.strides[axis] == 1 and depth // window[axis] >= _MIN_FOLD_DEPTH
    folds = window[axis] if can_fold else 1
    per_table = 5 if _codec_in_library(layer).name == "binary" else 3
    tables = _TABLE_STEP * math.ceil(depth / folds / per_table / _TABLE_STEP)
    per_tile = tables * (layer.group * _BUILD_TABLE + outputs * folds * _LOOKUP)

    *rows, columns = output_image
    # Rows lie end to end, with a margin between them that is computed and dropped.
    margin = (window[-1] - 1) * layer.dilations[-1] - min(
        layer.pads[len(image) - 1], layer.pads[-1]
    )
    pitch = columns + max(math.ceil(margin / layer.strides[-1]), 0)
    positions = (math.prod(rows) - 1) * pitch + columns
    elements = channels * layer.group * math.prod(image) + outputs * math.prod(rows) * columns
    return _CALL + math.ceil(positions / _LANES) * per_tile + _MOVE_ELEMENT * elements
