"""Give a model's convolutions on bytes the constants that their nodes in a file have."""

import math

import torch

from quantize_tool.formats.whole_sums import unit_of
from quantize_tool.graph.conversion import on_cpu
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.lowering.freezing import Freezer


@torch.no_grad()
def settle_sums(model: QuantizedModel) -> None:
    """From here until its weights change, it gives the same bytes as onnxruntime."""
    quantization = model.quantization
    if not (sums := quantization.eval_graph.roundings.sums):
        return
    with on_cpu(model) as view:
        layers = Freezer(view).layers
    for layer in (layer for layer in layers if layer.factors):
        step = float(quantization.input_quantizer(sums[layer.name].rounding).get_buffer("scale"))
        unit, bias = torch.tensor(unit_of(layer)), torch.tensor(layer.bias)
        quantization.whole_sum(layer.name).settle(unit, bias, step, math.gcd(*layer.factors))


def unsettle_sums(model: QuantizedModel) -> None:
    for call in model.quantization.eval_graph.roundings.sums:
        model.quantization.whole_sum(call).unsettle()
