"""Fit the ranges of all of a model's rounded inputs in one pass."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.quantizer_nodes import quantize_input
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import Walk
from quantize_tool.schemes.activations import InputQuantizer
from quantize_tool.support.batches import FeedBatch

#: For each quantizer. The best range of 8 bits cuts off about one value in 100,000.
_VALUES = 1 << 20


def has_range(quantizer: InputQuantizer) -> bool:
    frozen = quantizer.freeze()
    return frozen is not None and frozen.scale is not None


@torch.no_grad()
def sample_inputs(
    model: QuantizedModel, batches: Iterable[FeedBatch], rows: int
) -> dict[str, Tensor]:
    """By quantizer with a range, a column of the values that it would get if none rounded.

    `rows` is about how many the batches hold.
    """
    quantization, runner, found = model.quantization, Runner(model), defaultdict(list)
    names = {n for n in quantization.quantized_inputs if has_range(quantization.input_quantizer(n))}
    generator = torch.Generator().manual_seed(0)
    for batch in batches if names else ():
        walk = Walk(model, runner.prepare(batch.feed))
        for node in (node for node in walk if node.target is quantize_input):
            _, name, x = walk.value(node.args)
            walk.values[node], count = x, _VALUES * len(batch) // rows + 1
            if name in names and x.numel() > count:
                places = torch.randint(x.numel(), (count,), generator=generator)
                found[name].append(x.take(places.to(x.device)))
            elif name in names and x.numel():
                found[name].append(x.flatten().clone())
    return {name: torch.cat(parts).float()[:, None] for name, parts in found.items()}


def fit_ranges(model: QuantizedModel, batches: Iterable[FeedBatch], rows: int) -> None:
    """For a model in eval mode whose inputs are all `int8`, `int6` or float."""
    for name, values in sample_inputs(model, batches, rows).items():
        model.quantization.input_quantizer(name).fit(values, False)
