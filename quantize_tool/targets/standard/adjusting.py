"""Keep a model's weights within what int8 kernels multiply without overflow."""

import torch

from quantize_tool.capture.nodes import arguments
from quantize_tool.formats.whole_levels import SAFE_LEVEL
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.walk import latent_weights
from quantize_tool.schemes.presets import INT8
from quantize_tool.schemes.weights import FrozenWeight
from quantize_tool.targets.adjusting import FixedWeight, some_names, with_whole_ratios


def with_int8_ratios(model: QuantizedModel) -> list[str]:
    """Tables, recurrent layers and transposed convolutions multiply in float, and stay exact."""
    quantization = model.quantization
    largest = {
        name: SAFE_LEVEL if quantization.plan[name].activations == INT8 else 127
        for name in quantization.quantized_sites
        if (site := quantization.sites[name]).input_layouts
        if site.kind != "transposed conv"
    }
    return with_whole_ratios(model, largest)


@torch.no_grad()
def with_seven_bits(model: QuantizedModel) -> list[str]:
    """Halve the 8-bit weights of convolutions on 8-bit inputs. Depthwise kernels never overflow.

    Odd codes go up and down in turn, so their errors cancel where neighbouring inputs are alike.
    """
    quantization, names = model.quantization, []
    for name, weight in latent_weights(model):
        site, quantizer = quantization.sites[name], quantization.weight_quantizer(name)
        is_wide = quantizer.codec.top > SAFE_LEVEL and quantization.plan[name].activations == INT8
        if site.kind != "conv" or not is_wide or quantization.on_bytes:
            continue
        calls = (call for call in quantization.eval_graph.calls if call.site == name)
        groups = {arguments(call.node).get("groups", 1) for call in calls}
        codes, positive, negative = quantizer.freeze(weight)
        is_depthwise = site.shape[1] == 1 and groups == {site.channels}
        if is_depthwise or codes.abs().max() <= SAFE_LEVEL:
            continue
        halves = codes.cumsum(1).div(2, rounding_mode="floor")
        halves = halves.diff(dim=1, prepend=torch.zeros_like(halves[:, :1])).to(torch.int8)
        # Most rows of a coded layer have small codes, and no bit to spare.
        is_halved = (codes.abs().amax(1) > SAFE_LEVEL) | (quantizer.encoding == INT8)
        gain = 1 + is_halved.float()
        frozen = FrozenWeight(
            halves.where(is_halved[:, None], codes), gain * positive, gain * negative
        )
        quantization.replace_quantizer(quantizer, FixedWeight(quantizer, frozen))
        names.append(name)
    if not names:
        return []
    return [
        f"The 8-bit weights of {some_names(names)} were rounded to 7 bits, as int8 convolutions "
        "overflow on x86 processors without VNNI."
    ]
