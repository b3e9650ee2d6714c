"""What the writer and the validation of a `qonnx` file must agree on."""

import numpy as np

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import Floats
from quantize_tool.formats.whole_levels import levels_of

QONNX_DOMAIN = "qonnx.custom_op.general"
#: Ends the name of the node that quantizes a layer's weight.
WEIGHT_SUFFIX = "#levels"


def integer_weights(layer: PackedLayer) -> tuple[Floats, Floats]:
    """Whole numbers in the shape that the layer's operator takes, and each channel's gain.

    No gain is negative: the weights carry the sign.
    """
    factors, step = levels_of(layer)
    above, below = np.split(factors.astype(np.float32), 2, axis=1)
    codes = layer.codes.reshape(len(step), -1)
    whole = np.asarray(codes * np.where(codes > 0, above, below), "f4").reshape(layer.weight_shape)
    return whole.T if layer.kind == "Linear" else whole, step
