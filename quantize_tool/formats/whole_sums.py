"""A convolution from bytes to bytes in whole numbers, as ONNX's QLinearConv has it."""

from dataclasses import replace

import numpy as np

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import Floats
from quantize_tool.formats.packed_weight import PackedWeight
from quantize_tool.formats.whole_levels import LARGEST_BIAS, SAFE_LEVEL, whole_levels

#: The kernels count the codes +1 and -1 as numbers up to this.
_LARGEST_RATIO = 14
#: Times an input's step, a smaller one could vanish in float32.
_SMALLEST_STEP = 1e-24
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
    least = np.maximum(np.abs(layer.bias) / layer.input_scale / LARGEST_BIAS, _SMALLEST_STEP)
    least = np.exp2(np.ceil(np.log2(2 * least))) * factors[0]
    # Beside its bias, such a row's products are below the precision of a float.
    is_faint = np.abs(positive) < least
    if not (is_empty := is_faint | (peaks == 0)).any():
        return replace(layer, factors=factors)
    # An empty row's scale only serves its bias. One that a row has takes no more bits to store.
    scale = np.maximum(np.abs(positive[~is_empty]).min(initial=1), least)
    positive = np.where(is_empty, scale, positive).astype(np.float32)
    negative = np.where(is_empty, scale * ratio[1] / ratio[0], negative).astype(np.float32)
    weight = replace(layer.weight, positive_scale=positive, negative_scale=negative)
    if 0 in weight.codec.levels and (is_faint & (peaks > 0)).any():
        codes = codes * ~is_faint.reshape(-1, *[1] * (codes.ndim - 1))
        weight = PackedWeight.of(weight.codec, codes, positive, negative)
    elif (is_faint & (peaks > 0)).any():
        positive, negative = (np.where(is_faint, least, x).astype("f4") for x in (positive,) * 2)
        weight = replace(weight, positive_scale=positive, negative_scale=negative)
    return replace(layer, weight=weight, factors=factors)


def _common_ratio(layer: PackedLayer, top: int) -> tuple[int, int] | None:
    if not layer.weight.has_two_scales:
        return 1, 1
    scales = np.stack([layer.positive_scale, layer.negative_scale])
    strongest = int(np.abs(scales[0]).argmax())
    positive, negative = np.abs(scales[:, strongest : strongest + 1])
    up, down = map(int, whole_levels(positive, negative, _LARGEST_RATIO).factors[0])
    is_whole = np.allclose(scales[0] * down, scales[1] * up, rtol=_RATIO_NOISE, atol=0)
    return (up, down) if top == 1 and min(up, down) > 0 and is_whole else None


def bias_shift(layer: PackedLayer) -> Floats:
    """What rounding to whole steps adds to the bias of a layer with `factors`."""
    assert layer.bias is not None and layer.input_scale is not None
    step = layer.positive_scale / np.float32(layer.factors[0]) * layer.input_scale
    return np.asarray(np.rint(layer.bias / step) * step.astype(float) - layer.bias, np.float32)
