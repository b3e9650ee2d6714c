"""Average pooling as a depthwise convolution.

hls4ml refuses an AveragePool, and mixes up the axes of a GlobalAveragePool's input.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize_tool.formats.levels import INPUT_LEVELS
from quantize_tool.lowering.layer_graph import constant_of, inputs_of
from quantize_tool.targets.operators import Operators
from quantize_tool.targets.qonnx.inputs import is_padded
from quantize_tool.targets.qonnx.nodes import affine, quant


def mean_as_convolution(op: Operators, node: ir.Node) -> ir.Value | None:
    """None unless the node takes means over windows of one size, in one or two dimensions."""
    if node.op_type not in ("ReduceMean", "GlobalAveragePool", "AveragePool"):
        return None
    (x, *rest), given = inputs_of(node), node.attributes
    shape = list(x.shape or ())[1:]
    sizes = [size for size in shape if isinstance(size, int)]
    if len(shape) not in (2, 3) or len(sizes) < len(shape):
        return None
    channels, *image = sizes
    if node.op_type == "ReduceMean":
        axes = constant_of(rest[0]) if rest else None
        if axes is None or sorted(axes % (len(image) + 2)) != list(range(2, len(image) + 2)):
            return None
    elif given.get_int("ceil_mode", 0) or (
        is_padded(node) and not given.get_int("count_include_pad")
    ):
        return None
    ones = [1] * len(image)
    defaults = {
        "kernel_shape": image,
        "strides": ones,
        "dilations": ones,
        "pads": [0, 0] * len(ones),
    }
    window: dict[str, Any] = {
        key: list(given.get_ints(key, usual)) for key, usual in defaults.items()
    }
    weight = np.ones((channels, 1, *window["kernel_shape"]), np.float32)
    # With a name of its own, as FINN lets no two layers share a weight's Quant.
    levels = quant(op, weight, INPUT_LEVELS["ternary"], f"{node.name}#window")
    total = op("Conv", x, levels, group=channels, **window)
    mean = affine(op, total, np.full(channels, 1 / math.prod(weight.shape[2:])), 0, last=False)
    if given.get_int("keepdims", 1):
        return mean
    mean.shape = ir.Shape([next(iter(x.shape or ())), channels, *ones])
    return op("Flatten", mean, axis=1)
