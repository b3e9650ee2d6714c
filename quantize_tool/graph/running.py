"""Run a model on a feed, for its outputs and the values of chosen operators."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quantize_tool.capture.nodes import op_name
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.structure import fill_tensors
from quantize_tool.graph.architecture import has_large_linear, suits_channels_last
from quantize_tool.graph.model import QuantizedModel, mode_of, run
from quantize_tool.graph.walk import Walk
from quantize_tool.support.products import FasterProducts


@dataclass
class ForwardPass:
    """One forward pass: outputs by name, and the values of the operators asked for."""

    outputs: dict[str, Tensor]
    features: list[Tensor] = field(default_factory=list)


class Runner:
    """Runs a model's current graph in the fastest layout that it allows."""

    def __init__(self, model: QuantizedModel) -> None:
        self.model = model
        self._channels_last = suits_channels_last(model)
        self._products = FasterProducts if has_large_linear(model) else nullcontext

    def prepare(self, feed: Feed) -> Feed:
        """A copy of the feed in that layout. A model may write to its input."""

        def copied(x: Tensor) -> Tensor:
            if self._channels_last and x.ndim == 4:
                return x.to(memory_format=torch.channels_last, copy=True)
            return x.clone()

        return {name: copied(x) for name, x in feed.items()}

    def __call__(self, feed: Feed, features: tuple[str, ...] = ()) -> ForwardPass:
        names = mode_of(self.model).output_names
        if not features:
            with self._products():
                outputs = run(self.model, self.prepare(feed))
            return ForwardPass(dict(zip(names, outputs, strict=True)))
        walk = Walk(self.model, self.prepare(feed))
        # Copies, as the next step may work in place.
        found = [walk.result(node).clone() for node in walk if op_name(node) in features]
        return ForwardPass(dict(zip(names, walk.outputs, strict=True)), found)


def structured(model: QuantizedModel, outputs: Mapping[str, Tensor]) -> Any:
    """Outputs as the user's forward returns them."""
    return fill_tensors(mode_of(model).template, outputs)
