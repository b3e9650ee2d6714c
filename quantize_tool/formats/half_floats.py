"""A layer's scales and bias in 16 bits, where that loses no more than float32's own noise."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from quantize_tool.formats.layers import BIAS_NOISE
from quantize_tool.formats.levels import Floats

#: Of each scale. Folding a BatchNorm into one rounds it a few times.
_SCALE_NOISE = 4e-6


def narrowed_scales(scales: Floats) -> NDArray[Any]:
    return _narrowed(scales, _SCALE_NOISE * np.abs(scales))


def narrowed_bias(bias: Floats) -> NDArray[Any]:
    return _narrowed(bias, BIAS_NOISE * np.abs(bias).max(initial=0))


def _narrowed(array: Floats, noise: ArrayLike) -> NDArray[Any]:
    """As float16 or else bfloat16 if no entry moves by more than `noise`, and else as it is."""
    for dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        with np.errstate(over="ignore", invalid="ignore"):
            half = array.astype(dtype.numpy())
            if np.less_equal(np.abs(half.astype(np.float32) - array), noise).all():
                return half
    return array
