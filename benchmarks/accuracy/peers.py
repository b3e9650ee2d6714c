"""Brevitas, and the float model trained on, under the conditions of our own runs.

Both get the same rows, epochs, batch size, optimiser, schedule and autocast. Brevitas keeps the
first and last layer at 8 bits, has a scale per channel, and gets BatchNorm re-estimated at the end.
"""

import copy
import math

import torch
from brevitas import nn as quantized
from brevitas.quant import (
    Int8WeightPerChannelFloat,
    SignedBinaryWeightPerTensorConst,
    SignedTernaryWeightPerTensorConst,
)
from torch import Tensor, nn

BATCH = 64
#: Scales that start at each channel's mean magnitude and are then learned.
_FITTED = {
    "scaling_impl_type": "parameter_from_stats",
    "scaling_stats_op": "ave",
    "scaling_per_output_channel": True,
    "scaling_min_val": 1e-10,
}
_WEIGHTS = {
    "ternary": SignedTernaryWeightPerTensorConst.let(**_FITTED, threshold=0.7),
    "binary": SignedBinaryWeightPerTensorConst.let(**_FITTED),
}


def weighted_layers(model: nn.Module) -> dict[str, nn.Module]:
    kinds = nn.Conv2d | nn.Linear | nn.Embedding
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def quantized_twin(layer: nn.Module, weight_quant: type) -> nn.Module:
    if isinstance(layer, nn.Embedding):
        twin = quantized.QuantEmbedding(*layer.weight.shape, weight_quant=weight_quant)
    else:
        options = {"bias": layer.bias is not None, "weight_quant": weight_quant}
        if isinstance(layer, nn.Linear):
            twin = quantized.QuantLinear(layer.in_features, layer.out_features, **options)
        else:
            shape = layer.in_channels, layer.out_channels, layer.kernel_size
            twin = quantized.QuantConv2d(
                *shape, layer.stride, layer.padding, groups=layer.groups, **options
            )
    for key, parameter in layer.named_parameters():
        getattr(twin, key).data.copy_(parameter.data)
    return twin


def with_brevitas(model: nn.Module, weights: str) -> nn.Module:
    model = copy.deepcopy(model)
    layers = weighted_layers(model)
    for number, (name, layer) in enumerate(layers.items()):
        is_kept = number in (0, len(layers) - 1)
        weight_quant = Int8WeightPerChannelFloat if is_kept else _WEIGHTS[weights]
        model.set_submodule(name, quantized_twin(layer, weight_quant))
    return model


def tune(model: nn.Module, x: Tensor, y: Tensor, epochs: int, rate: float, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.Adam(model.parameters(), rate, betas=(0.9, 0.99), fused=True)
    steps = epochs * (len(x) // BATCH)

    def factor(step: int) -> float:
        done = (step + 0.5) / steps
        return min(done / 0.05, 1) * (1 + math.cos(math.pi * done)) / 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    x = x.to(memory_format=torch.channels_last)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).tensor_split(len(x) // BATCH):
            with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
                loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    torch.optim.swa_utils.update_bn(x[torch.randperm(len(x))[:4096]].split(BATCH), model)
    return model.eval()
