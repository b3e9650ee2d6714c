"""Stand-in operators that carry only a shape through the PyTorch exporter."""

from collections.abc import Callable
from typing import Any

import torch
import torch.onnx.ops
from torch import Tensor

from quantize_tool.formats.layers import PackedLayer
from quantize_tool.lowering.geometry import output_shape

DOMAIN = "quantize_tool.marker"


def _marker(kind: str, inputs: tuple[Tensor, ...], attributes: Any, shape: Any) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{kind}", inputs, attributes, dtype=torch.float32, shape=shape, version=1
    )


def layer(index: int, packed: PackedLayer) -> Callable[..., Tensor]:
    """A function of the layer's input and residual that becomes the layer's node."""

    def packed_layer(*operands: Tensor) -> Tensor:
        shape = output_shape(packed, operands[0].shape if operands else ())
        return _marker("Layer", operands, {"index": index}, shape)

    return packed_layer


def tap(call: str, x: Tensor) -> Tensor:
    """Becomes an Identity node by which validation finds a quantizer's input."""
    return _marker("Tap", (x,), {"call": call}, x.shape)
