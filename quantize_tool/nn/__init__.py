"""Straight-through layers with correct gradients, for any model. See docs/layers.md."""

from quantize_tool.nn.activations import Round, Sign, Step, TopK
from quantize_tool.nn.hadamard import Hadamard
from quantize_tool.nn.quantized import (
    BinaryConv1d,
    BinaryConv2d,
    BinaryLinear,
    TernaryConv1d,
    TernaryConv2d,
    TernaryLinear,
)

__all__ = [
    "BinaryConv1d",
    "BinaryConv2d",
    "BinaryLinear",
    "Hadamard",
    "Round",
    "Sign",
    "Step",
    "TernaryConv1d",
    "TernaryConv2d",
    "TernaryLinear",
    "TopK",
]
