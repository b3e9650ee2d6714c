"""The default target: our own node for each layer, which any onnxruntime can run."""

from collections.abc import Sequence

import onnx_ir as ir

from quantize_tool.formats.layers import KERNEL_DOMAIN, STANDARD_DOMAIN, PackedLayer
from quantize_tool.targets.kernel_rule import uses_kernel
from quantize_tool.targets.nodes import NodeWriter


def write_layer(
    writer: NodeWriter,
    layer: PackedLayer,
    input_shape: tuple[int, ...],
    operands: Sequence[ir.Value],
) -> list[ir.Node]:
    """The nodes for a layer, given its input and residual. The last one gives the result."""
    domain = KERNEL_DOMAIN if uses_kernel(layer, input_shape) else STANDARD_DOMAIN
    return [writer.node(layer, domain, *operands)]
