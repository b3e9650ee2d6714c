"""Store the very same weights in another way: entropy-coded, or at a fixed width."""

import torch

from quantize_tool.formats.codecs import narrowest_width
from quantize_tool.formats.codecs.codec import Width
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.walk import latent_weights
from quantize_tool.schemes.presets import CODED
from quantize_tool.targets.adjusting import FixedWeight, adjusted

FIXED = "fixed"
PACKINGS = (CODED, FIXED)


@torch.no_grad()
def repacked(model: QuantizedModel, packing: str) -> tuple[QuantizedModel, list[str]]:
    """A view of the model with every layer in `packing`, and the layers that were not."""
    names = [
        name
        for name in model.quantization.quantized_sites
        if isinstance(model.quantization.weight_quantizer(name).codec, Width) != (packing == FIXED)
    ]

    def repack(view: QuantizedModel) -> list[str]:
        for name, weight in latent_weights(view):
            if name in names:
                quantizer = view.quantization.weight_quantizer(name)
                frozen = quantizer.freeze(weight)
                encoding = CODED if packing == CODED else narrowest_width(frozen.codes.numpy()).name
                replacement = FixedWeight(quantizer, frozen, encoding)
                view.quantization.replace_quantizer(quantizer, replacement)
        return names

    return adjusted(model, [repack] if names else [])
