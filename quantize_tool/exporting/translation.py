"""Translate a lowered graph's standard operators with the PyTorch exporter."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from quantize_tool.errors import InputError, first_line
from quantize_tool.exporting.functions import OPSET
from quantize_tool.exporting.lowering import Lowered
from quantize_tool.graph.calling import Feed
from quantize_tool.graph.tracing import FreeAxes, dynamic_shapes, quiet_export


class _Variadic(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *tensors: Tensor) -> Any:
        return self.module(*tensors)


def translate(lowered: Lowered, feed: Feed, free: FreeAxes) -> ir.Model:
    tensors = tuple(tensor.clone() for tensor in feed.values())
    try:
        with quiet_export(), torch.no_grad():
            program = torch.export.export(
                _Variadic(lowered.module).eval(), tensors, dynamic_shapes=dynamic_shapes(feed, free)
            )
            exported = torch.onnx.export(program, opset_version=OPSET, dynamo=True, verbose=False)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(
            f"The model cannot be written as ONNX: {first_line(cause)} "
            "Replace that operator with ones that torch.onnx supports."
        ) from error
    assert exported is not None
    return exported.model
