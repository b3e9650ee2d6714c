"""Which layers the kernel library should run: a fixed rule on shapes."""

from quantize_tool.layers import PackedLayer


def uses_kernel(layer: PackedLayer, input_shape: tuple[int, ...]) -> bool:
    """`input_shape` is the layer's input for the example, whose batch size must not matter."""
    return layer.kind in ("Linear", "Conv1d", "Conv2d") and layer.encoding != "int8"
