"""Change a model to what another runtime's integers can hold, for the time of an export.

The writer and validation then see the same model, so both can stay exact.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from quantize_tool.capture.nodes import arguments, op_name
from quantize_tool.formats.whole_levels import SAFE_LEVEL, whole_levels
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.rewrite import quantize_input
from quantize_tool.graph.walk import latent_weights
from quantize_tool.schemes.activations import Int8Input
from quantize_tool.schemes.presets import INT8
from quantize_tool.schemes.weights import FrozenWeight, WeightQuantizer
from quantize_tool.support.errors import InputError

#: Of the larger scale. TTQ's stay within a fifth of this.
_MOST_CHANGE = 0.02
#: With this step the last byte is just within 6, so a runtime can leave the ReLU6 to the rounding.
_RELU6_SCALE = float(np.nextafter(np.float32(6 / 255), np.float32(0)))
Replacements = dict[nn.Module, nn.Module]
#: Enters the quantizers to use in place of the model's own, and says what that changes.
Adjustment = Callable[[QuantizedModel, Replacements], list[str]]


class _FixedWeight(WeightQuantizer):
    """The given codes and scales, whatever the latent weight is."""

    def __init__(self, original: WeightQuantizer, frozen: FrozenWeight) -> None:
        super().__init__(len(frozen.codes))
        self.encoding = original.encoding
        self.frozen = frozen

    def forward(self, weight: Tensor) -> Tensor:
        codes, positive, negative = self.frozen
        return codes * torch.where(codes > 0, positive[:, None], negative[:, None])

    def freeze(self, weight: Tensor) -> FrozenWeight:
        return self.frozen


def for_int8_kernels(model: QuantizedModel, replacements: Replacements) -> list[str]:
    """Tables, recurrent layers and transposed convolutions multiply in float, and stay exact."""
    quantization = model.quantization
    largest = {
        name: SAFE_LEVEL if quantization.plan[name].activations == INT8 else 127
        for name in quantization.quantized_sites
        if (site := quantization.sites[name]).input_layouts
        if site.kind != "transposed conv"
    }
    _within_relu6(model, replacements)
    return _with_whole_ratios(model, largest, replacements) + _with_seven_bits(model, replacements)


def for_single_scales(model: QuantizedModel, replacements: Replacements) -> list[str]:
    largest = dict.fromkeys(model.quantization.quantized_sites, 127)
    _within_relu6(model, replacements)
    return _with_whole_ratios(model, largest, replacements)


@contextmanager
def adjusted(model: QuantizedModel, adjust: Adjustment | None) -> Iterator[list[str]]:
    """Gives a sentence for each kind of change. The model is as before once the block ends."""
    replacements: Replacements = {}
    notes = adjust(model, replacements) if adjust else []
    holders = model.quantization.weights, model.quantization.inputs
    places = [(holder, *item) for holder in holders for item in holder.items()]
    try:
        for holder, key, original in places:
            holder[key] = replacements.get(original, original)
        yield notes
    finally:
        for holder, key, original in places:
            holder[key] = original


def some_names(names: list[str]) -> str:
    return f"layer {names[0]}" if len(names) == 1 else f"{len(names)} layers, such as {names[0]},"


@torch.no_grad()
def _with_whole_ratios(
    model: QuantizedModel, largest: Mapping[str, int], replacements: Replacements
) -> list[str]:
    """`largest` gives the greatest integer that each of the weights to adjust may hold."""
    quantization, changes = model.quantization, {}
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
        replacements[quantizer] = _FixedWeight(quantizer, FrozenWeight(codes, *torch.tensor(whole)))
        if change > 1e-5:
            changes[name] = change
    if not changes:
        return []
    return [
        f"The two scales of {some_names(list(changes))} became two whole levels, which moved them "
        f"by at most {100 * max(changes.values()):.2g}%."
    ]


@torch.no_grad()
def _with_seven_bits(model: QuantizedModel, replacements: Replacements) -> list[str]:
    """Halve the 8-bit weights of convolutions on 8-bit inputs. Depthwise kernels never overflow.

    Odd codes go up and down in turn, so their errors cancel where neighbouring inputs are alike.
    """
    quantization, names = model.quantization, []
    for name, weight in latent_weights(model):
        site, quantizer = quantization.sites[name], quantization.weight_quantizer(name)
        is_wide = quantizer.encoding == INT8 and quantization.plan[name].activations == INT8
        if site.kind != "conv" or not is_wide:
            continue
        calls = (call for call in quantization.eval_graph.calls if call.site == name)
        groups = {arguments(call.node).get("groups", 1) for call in calls}
        current = replacements.get(quantizer, quantizer)
        assert isinstance(current, WeightQuantizer)
        codes, positive, negative = current.freeze(weight)
        is_depthwise = site.shape[1] == 1 and groups == {site.channels}
        if is_depthwise or codes.abs().max() <= SAFE_LEVEL:
            continue
        halves = codes.cumsum(1).div(2, rounding_mode="floor")
        codes = halves.diff(dim=1, prepend=torch.zeros_like(halves[:, :1])).to(torch.int8)
        frozen = FrozenWeight(codes, 2 * positive, 2 * negative)
        replacements[quantizer] = _FixedWeight(quantizer, frozen)
        names.append(name)
    if not names:
        return []
    return [
        f"The 8-bit weights of {some_names(names)} were rounded to 7 bits, as int8 convolutions "
        "overflow on x86 processors without VNNI."
    ]


def _within_relu6(model: QuantizedModel, replacements: Replacements) -> None:
    """Spend no levels above a ReLU6's 6. The finer steps lose nothing."""
    quantization = model.quantization
    for node in quantization.eval_graph.trace.module.graph.nodes:
        if node.target is not quantize_input:
            continue
        source, quantizer = node.all_input_nodes[-1], quantization.input_quantizer(node.args[1])
        bounds = [arguments(source).get(key) for key in ("min_val", "max_val")]
        is_relu6 = op_name(source) == "relu6" or (op_name(source), bounds) == ("hardtanh", [0, 6])
        is_unsigned = isinstance(quantizer, Int8Input) and quantizer.freeze().zero_point != 0
        if is_relu6 and is_unsigned and quantizer.get_buffer("scale") > _RELU6_SCALE:
            replacements[quantizer] = copy.deepcopy(quantizer)
            replacements[quantizer].get_buffer("scale").fill_(_RELU6_SCALE)
