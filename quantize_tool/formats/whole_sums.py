"""A convolution from bytes to bytes in whole numbers, as ONNX's QLinearConv has it."""

from dataclasses import replace

import numpy as np

from quantize_tool.formats.half_floats import narrowed_bias, narrowed_scales
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import Floats
from quantize_tool.formats.whole_levels import LARGEST_BIAS, SAFE_LEVEL, SMALLEST_STEP, whole_levels

#: The kernels count the codes +1 and -1 as numbers up to this.
_LARGEST_RATIO = 14
_RATIO_NOISE = 1e-5


def with_whole_sums(layer: PackedLayer) -> PackedLayer:
    """The layer with `factors`, if its two scales are equal or in one ratio of small numbers.

    The bias counts in steps of the integer weights, so those are made as large as is safe.
    """
    codes, positive, negative = layer.weight.unpacked()
    peaks = np.abs(codes.reshape(len(codes), -1)).max(1)
    if (ratio := _common_ratio(layer, int(peaks.max()))) is None:
        return layer
    gain = 2 ** int(np.log2(max(SAFE_LEVEL // (max(int(peaks.max()), 1) * max(ratio)), 1)))
    factors = ratio[0] * gain, ratio[1] * gain
    assert layer.bias is not None and layer.input_scale is not None
    least = np.maximum(np.abs(layer.bias) / layer.input_scale / LARGEST_BIAS, SMALLEST_STEP)
    least = np.exp2(np.ceil(np.log2(2 * least))) * factors[0]
    # With a smaller scale the bias would overflow, and beside it the products are float noise.
    scale = np.where(np.abs(positive) < least, least, positive)
    # An empty row's scale only serves its bias. One that another row has is as cheap to store.
    finest = np.abs(scale[peaks > 0]).min(initial=1)
    scale = np.where(peaks == 0, np.maximum(finest, least), scale).astype(np.float32)
    # As a file has them, so that every form of the layer rounds alike.
    positive = narrowed_scales(scale).astype(np.float32)
    negative = positive if ratio == (1, 1) else positive * np.float32(ratio[1] / ratio[0])
    weight = layer.weight.rescaled(positive, negative)
    bias = narrowed_bias(layer.bias).astype(np.float32)
    return replace(layer, weight=weight, bias=bias, factors=factors)


def _common_ratio(layer: PackedLayer, top: int) -> tuple[int, int] | None:
    if not layer.weight.has_two_scales:
        return 1, 1
    scales = np.stack([layer.positive_scale, layer.negative_scale])
    strongest = int(np.abs(scales[0]).argmax())
    positive, negative = np.abs(scales[:, strongest : strongest + 1])
    up, down = map(int, whole_levels(positive, negative, _LARGEST_RATIO).factors[0])
    is_whole = np.allclose(scales[0] * down, scales[1] * up, rtol=_RATIO_NOISE, atol=0)
    return (up, down) if top == 1 and min(up, down) > 0 and is_whole else None


def unit_of(layer: PackedLayer) -> Floats:
    """For each row of a layer with `factors`, what a 1 in its sum stands for."""
    assert layer.input_scale is not None
    return layer.positive_scale / np.float32(layer.factors[0]) * layer.input_scale


def bias_shift(layer: PackedLayer) -> Floats:
    """What rounding to whole units adds to its bias."""
    assert layer.bias is not None
    unit = unit_of(layer)
    return np.asarray(np.rint(layer.bias / unit) * unit.astype(float) - layer.bias, np.float32)
