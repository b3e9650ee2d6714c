"""Translate a lowered graph's standard operators with the PyTorch exporter."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn

from quantize_tool.capture.nodes import op_name, source_line
from quantize_tool.capture.signature import Feed, resize
from quantize_tool.capture.tracing import FreeAxes, dynamic_shapes, quiet_export
from quantize_tool.formats.layers import OPSET
from quantize_tool.lowering.complex_values import with_complex_steps_split
from quantize_tool.lowering.lowering import Lowered
from quantize_tool.support.errors import InputError, first_line


class _Variadic(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *tensors: Tensor) -> Any:
        return self.module(*tensors)


def _exportable(tensor: Tensor, free: Sequence[int]) -> Tensor:
    """Export fixes an axis of size 1, and marks the tensor that it is given."""
    for axis in free:
        tensor = resize(tensor, axis, max(2, tensor.shape[axis]))
    return tensor.clone()


def _name_batch(model: ir.Model, batch_axes: Sequence[int | None]) -> None:
    """The exporter names a size anew for each input, unless some operator ties the two."""
    graph = model.graph
    sizes = [
        value.shape[axis]
        for value, axis in zip(graph.inputs, batch_axes, strict=True)
        if value.shape is not None and axis is not None
    ]
    symbols = [size for size in sizes if not isinstance(size, int)]
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(["batch" if size in symbols else size for size in value.shape])


def _place_of(message: str, module: nn.Module) -> str:
    """The user's line for an operator that the message names, perhaps as one of its steps."""
    named = re.search(r"op='\w+\.(\w+)'", message)
    if named is None or not isinstance(module, fx.GraphModule):
        return ""
    nodes = {op_name(node): node for node in reversed(module.graph.nodes)}
    close = difflib.get_close_matches(named[1], nodes, 1, cutoff=0.7)
    return f" ({close[0]}{source_line(nodes[close[0]])})" if close else ""


def translate(lowered: Lowered, feed: Feed, free: FreeAxes) -> ir.Model:
    tensors = tuple(_exportable(tensor, free[name]) for name, tensor in feed.items())
    try:
        with quiet_export(), torch.no_grad():
            program = torch.export.export(
                _Variadic(lowered.module).eval(), tensors, dynamic_shapes=dynamic_shapes(feed, free)
            )
            program = with_complex_steps_split(program)
            exported = torch.onnx.export(program, opset_version=OPSET, dynamo=True, verbose=False)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(
            f"The model cannot be written as ONNX{_place_of(str(cause), lowered.module)}: "
            f"{first_line(cause)} Replace that operator with ones that torch.onnx supports."
        ) from error
    assert exported is not None
    _name_batch(exported.model, [lowered.batch_axes.get(name) for name in feed])
    return exported.model
