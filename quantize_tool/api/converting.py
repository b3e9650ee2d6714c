"""`convert`: a float model in, a quantized copy out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from quantize_tool.capture.capture import capture
from quantize_tool.graph.conversion import build
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import make_plan
from quantize_tool.job.choices import combine_choices
from quantize_tool.lowering.settling import settle_sums
from quantize_tool.schemes.presets import Scheme
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.support.errors import InputError


@torch.inference_mode(False)
def convert(
    model: nn.Module,
    example_inputs: Any,
    scheme: str | Scheme | None = None,
    *,
    activations: str | None = None,
    keep: Sequence[str] = (),
    quantize_all: bool = False,
    recipe: Recipe | None = None,
) -> QuantizedModel:
    """A copy of `model` with straight-through quantizers, in the same train or eval mode.

    Args:
        model: The trained float model, which is left as it is.
        example_inputs: A tuple of forward's arguments, or a dict of them by name, with any batch
            size. It sets the first activation ranges, so real data serves best.
        scheme: ttq (the default), twn, bitnet, tnn, binary, xnor, ternary2, int4, int8 or a Scheme.
        activations: float, int8, int6, ternary, binary, step or topk:K; by default the scheme's.
        keep: Layers to keep at 8 bits (`"GLOB"`) or in float (`"GLOB=float"`).
        quantize_all: Apply the scheme to the first and last layers too.
        recipe: Choices for single layers.

    Example:
        >>> qmodel = qt.convert(model, (x[:8],), "twn", keep=["4=float"])
        >>> qmodel(x).shape
        torch.Size([512, 4])
    """
    if isinstance(model, QuantizedModel):
        raise InputError("The model is already converted. Pass the original float model.")
    recipe = combine_choices(recipe, scheme, activations, keep, quantize_all)
    captured, state = capture(model, example_inputs)
    plan = make_plan(captured, recipe)
    converted = build(captured, state, plan, captured.interface.signature.feed(example_inputs))
    settle_sums(converted)
    return converted.train(model.training)
