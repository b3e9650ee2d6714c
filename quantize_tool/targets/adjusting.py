"""Bring a model within what another runtime's integers can hold.

The writer and validation are given the same adjusted model, so both can stay exact.
"""

import copy
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from quantize_tool.formats.whole_levels import whole_levels
from quantize_tool.graph.conversion import eval_view
from quantize_tool.graph.kept_ranges import keep_ranges, kept_ranges
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.quantizer_nodes import activation_of, quantize_input
from quantize_tool.graph.walk import latent_weights
from quantize_tool.schemes.activations import Int8Input
from quantize_tool.schemes.weights import FrozenWeight, WeightQuantizer
from quantize_tool.support.errors import InputError

#: Of the larger scale. TTQ's stay within a fifth of this.
_MOST_CHANGE = 0.02
#: With this step the last byte is just within 6, so a runtime can leave the ReLU6 to the rounding.
_RELU6_SCALE = float(np.nextafter(np.float32(6 / 255), np.float32(0)))
#: Replaces quantizers in a view of the model, and gives a sentence for each kind of change.
Adjustment = Callable[[QuantizedModel], list[str]]


class FixedWeight(WeightQuantizer):
    """The given codes and scales, whatever the latent weight is."""

    def __init__(
        self, original: WeightQuantizer, frozen: FrozenWeight, encoding: str | None = None
    ) -> None:
        super().__init__(len(frozen.codes))
        self.encoding = encoding or original.encoding
        self.frozen = frozen

    def forward(self, weight: Tensor) -> Tensor:
        codes, positive, negative = self.frozen
        return codes * torch.where(codes > 0, positive[:, None], negative[:, None])

    def freeze(self, weight: Tensor) -> FrozenWeight:
        return self.frozen


def adjusted(
    model: QuantizedModel, adjustments: Sequence[Adjustment]
) -> tuple[QuantizedModel, list[str]]:
    """A view of the model with the adjustments made, and their notes."""
    if not adjustments:
        return model, []
    view, ranges = eval_view(model), kept_ranges(model)
    notes = [note for adjust in adjustments for note in adjust(view)]
    keep_ranges(view, ranges)
    return view, notes


def some_names(names: list[str]) -> str:
    return f"layer {names[0]}" if len(names) == 1 else f"{len(names)} layers, such as {names[0]},"


@torch.no_grad()
def with_whole_ratios(model: QuantizedModel, largest: Mapping[str, int] | None = None) -> list[str]:
    """Turn a scale for each sign into one scale and two whole levels.

    `largest` gives the greatest integer for each weight to adjust. By default all get 127.
    """
    quantization, changes = model.quantization, {}
    if largest is None:
        largest = dict.fromkeys(quantization.quantized_sites, 127)
    for name, weight in latent_weights(model):
        if name not in largest:
            continue
        quantizer = quantization.weight_quantizer(name)
        codes, positive, negative = quantizer.freeze(weight)
        scales = torch.stack([positive, negative]).numpy()
        if np.array_equal(*scales) or not np.isfinite(scales).all():
            continue
        factor = largest[name] // quantizer.codec.top
        whole = whole_levels(scales[0], scales[1], factor).scales
        change = float((np.abs(whole - scales) / np.abs(scales).max(0).clip(1e-30)).max())
        if change > _MOST_CHANGE:
            raise InputError(
                f"This target cannot hold layer {name}: its {quantizer.encoding} codes "
                "have a scale for each sign, and together they do not fit 8 bits. Give it a "
                "scheme with one scale, or use the portable target."
            )
        frozen = FrozenWeight(codes, *torch.tensor(whole))
        quantization.replace_quantizer(quantizer, FixedWeight(quantizer, frozen))
        if change > 1e-5:
            changes[name] = change
    if not changes:
        return []
    return [
        f"The two scales of {some_names(list(changes))} became two whole levels, which moved them "
        f"by at most {100 * max(changes.values()):.2g}%."
    ]


def within_relu6(model: QuantizedModel) -> list[str]:
    """Spend no levels above a ReLU6's 6. The finer steps lose nothing."""
    quantization = model.quantization
    for node in quantization.eval_graph.trace.module.graph.nodes:
        if node.target is not quantize_input:
            continue
        source, quantizer = node.all_input_nodes[-1], quantization.input_quantizer(node.args[1])
        is_relu6 = activation_of(source) == "relu6"
        is_unsigned = isinstance(quantizer, Int8Input) and quantizer.freeze().zero_point != 0
        if is_relu6 and is_unsigned and quantizer.get_buffer("scale") > _RELU6_SCALE:
            quantization.replace_quantizer(quantizer, finer := copy.deepcopy(quantizer))
            finer.get_buffer("scale").fill_(_RELU6_SCALE)
    return []
