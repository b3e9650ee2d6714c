"""Convolution attributes and output shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantize_tool.formats.layers import PackedLayer


def convolution_geometry(named: Mapping[str, Any], kernel: Sequence[int]) -> dict[str, Any]:
    """ONNX attributes from an ATen convolution's arguments."""

    def per_axis(values: Sequence[int]) -> tuple[int, ...]:
        return tuple(values) if len(values) == len(kernel) else (values[0],) * len(kernel)

    dilations, padding = per_axis(named["dilation"]), named["padding"]
    if padding == "same":
        # PyTorch puts an odd total's extra cell at the end.
        totals = [dilation * (size - 1) for dilation, size in zip(dilations, kernel, strict=True)]
        pads = (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
    else:
        pads = per_axis([0] if padding == "valid" else padding) * 2
    strides = per_axis(named["stride"])
    return {"strides": strides, "pads": pads, "dilations": dilations, "group": named["groups"]}


def output_shape(layer: PackedLayer, input_shape: Sequence[Any]) -> list[Any]:
    """Sizes may be symbolic."""
    channels, row, *kernel = layer.weight_shape
    if layer.kind == "Weight":
        return list(layer.weight_shape)
    if layer.kind == "Embedding":
        return [*input_shape, row]
    if layer.kind == "Linear":
        return [*input_shape[:-1], channels]
    shape = [input_shape[0], channels]
    for axis, size in enumerate(kernel):
        padded = input_shape[2 + axis] + layer.pads[axis] + layer.pads[len(kernel) + axis]
        shape.append((padded - layer.dilations[axis] * (size - 1) - 1) // layer.strides[axis] + 1)
    return shape
