"""A weight's two scales as whole numbers of one step, for runtimes that have a single scale."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import Floats

#: Without VNNI, x86 adds two products of a byte and a weight in 16 bits, which hold 2 * 255 * 64.
SAFE_LEVEL = 64
#: The bytes between two levels of a binary or ternary input, so that a bias can be finer than one.
LEVEL_STEPS = 32
#: The largest bias as an integer. It leaves room in 32 bits for the sum of products.
LARGEST_BIAS = 2.0**30
#: Times an input's step, a smaller one could vanish in float32.
SMALLEST_STEP = 1e-24
#: The metadata entry in which a `standard` file lists its layers.
TABLE_KEY = "quantize_tool_layers"
#: Ends the name of the Add node of a layer whose residual the model itself rounds.
SHORTCUT_SUFFIX = "#shortcut"
_EXACT = 1e-6


class WholeLevels(NamedTuple):
    """Each row's scales are `step` times its two `factors`: for codes above zero, and below."""

    factors: NDArray[np.int64]
    step: Floats

    @property
    def scales(self) -> Floats:
        """`[2, rows]`."""
        return np.asarray(self.factors.T * self.step, np.float32)


def whole_levels(positive: Floats, negative: Floats, largest: int) -> WholeLevels:
    """The smallest factors, of at most `largest` in magnitude, that come closest to the ratio."""
    scales = np.stack([positive, negative], 1).astype(np.float64)
    peak = np.abs(scales).max(1, keepdims=True)
    shares = np.divide(scales, peak, out=np.ones_like(scales), where=peak > 0)
    factors, least = np.zeros_like(shares), np.full(len(shares), np.inf)
    for top in range(1, max(largest, 1) + 1):
        rounded = np.rint(shares * top)
        error = np.abs(rounded / top - shares).max(1)
        better = error < least - _EXACT
        factors[better], least[better] = rounded[better], error[better]
        if least.max() < _EXACT:
            break
    step = np.abs(scales).sum(1) / np.abs(factors).sum(1)
    return WholeLevels(factors.astype(np.int64), step.astype(np.float32))


def levels_of(layer: PackedLayer) -> WholeLevels:
    """The factors and steps of a layer whose scales already have a whole ratio."""
    return whole_levels(layer.positive_scale, layer.negative_scale, 127 // layer.weight.levels[-1])


def largest_whole(layer: PackedLayer) -> int:
    """No whole weight of a layer with `factors` is beyond this."""
    return max(layer.factors) * max(int(np.abs(layer.codes).max()), 1)


def may_overflow(layer: PackedLayer, largest: int) -> bool:
    """Whether onnxruntime's kernel for signed weights up to `largest` could, without VNNI."""
    is_depthwise = layer.weight_shape[1] == 1 and layer.group == layer.weight_shape[0]
    takes_all_bytes = layer.input_kind == ("int8" if layer.kind == "Linear" else "uint8")
    return takes_all_bytes and largest > SAFE_LEVEL and (layer.kind == "Linear" or not is_depthwise)


def byte_scale(layer: PackedLayer) -> Floats | None:
    """The value of one step of the layer's input bytes; None if that is not fixed."""
    if layer.input_scale is None:
        return None
    return np.asarray(layer.input_scale / (1 if layer.thresholds is None else LEVEL_STEPS), "f4")


def least_step(layer: PackedLayer) -> Floats:
    """For each row, the step of the weights below which its bias would overflow."""
    scale = byte_scale(layer)
    if scale is None or layer.bias is None:
        return np.zeros_like(layer.positive_scale)
    return np.asarray(np.abs(layer.bias) / scale / LARGEST_BIAS, np.float32)
