"""Codes as a fit gives them. `python -m tests.coded_samples FOLDER` writes streams to fuzz."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.packed_weight import PackedWeight
from quantize_tool.graph.walk import latent_weights

CODED = CODECS["coded"]


def bell_codes(shape, spread, top=127, seed=0):
    """Heavy-tailed, as a trained layer's are."""
    values = np.random.default_rng(seed).standard_t(6, shape) * spread
    return np.rint(values).clip(-top, top).astype(np.int8)


def with_codes(layer, codes, codec=CODED):
    return replace(layer, weight=PackedWeight.of(codec, codes, *layer.weight.unpacked()[1:]))


@torch.no_grad()
def coarsened(model):
    """Give each coded layer about two bits a weight, and a last row of larger codes."""
    for name, weight in latent_weights(model):
        if (quantizer := model.quantization.weight_quantizer(name)).encoding == CODED.name:
            step = weight.std(1, keepdim=True)
            step[-1] = weight[-1].abs().max() / (100 if len(step) == 8 else 6)
            quantizer.set_step(step.bfloat16().float())
    return model


if __name__ == "__main__":
    for size in (0, 7, 300, 5000):
        for spread in (0, 0.2, 0.7, 3, 40):
            stream = CODED.pack(bell_codes((1, size), spread))
            stream.tofile(Path(sys.argv[1]) / f"{size}-{spread}.coded")
