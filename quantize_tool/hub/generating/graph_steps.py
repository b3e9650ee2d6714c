"""Run captured entry points step by step, as a client will run their files."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantize_tool.capture.signature import Feed
from quantize_tool.decoding.module_steps import mask_and_positions
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.running import Runner
from quantize_tool.hub.generating.entries import STATES, STATES_MASK, STATES_TO_CACHE
from quantize_tool.runtime.steps import PAST, PRESENT


class GraphSteps:
    """`Steps` on PyTorch graphs. `feeds` keeps what the decoder was given since the start."""

    def __init__(self, decoder: QuantizedModel, encoder: QuantizedModel | None = None) -> None:
        self._decoder, self._encoder = decoder, encoder
        self._specs = decoder.quantization.interface.inputs
        self._known: Feed = {}
        self.feeds: list[Feed] = []

    def start(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        self._known, self.feeds = {}, []
        if self._encoder is not None:
            feed = {name: torch.from_numpy(x) for name, x in inputs.items()}
            (states,) = Runner(self._encoder)(feed).outputs.values()
            self._known = {STATES: states, STATES_TO_CACHE: states}
            self._known |= {STATES_MASK: feed["attention_mask"]} if "attention_mask" in feed else {}

    def step(
        self, tokens: NDArray[np.int64], mask: NDArray[np.int64] | None = None
    ) -> NDArray[np.float32]:
        known = self._known
        whole, positions = mask_and_positions(known.get("attention_mask"), tokens, mask)
        known.update(input_ids=torch.from_numpy(tokens), attention_mask=whole)
        known.update(position_ids=positions)
        if not self.feeds:
            self._start_caches(len(tokens))
        self.feeds.append(feed := {spec.name: known[spec.name] for spec in self._specs})
        return self._run(feed, ".encoder.", keeps=False).numpy()

    def _start_caches(self, rows: int) -> None:
        known = self._known
        for spec in (spec for spec in self._specs if spec.name.startswith(PAST)):
            length = known[STATES].shape[1] if ".encoder." in spec.name else 0
            known[spec.name] = torch.zeros(rows, spec.shape[1], length, spec.shape[3])
        if self._encoder is not None:
            self._run({spec.name: known[spec.name] for spec in self._specs}, ".encoder.", True)
            known[STATES_TO_CACHE] = known[STATES][:, :1]

    def _run(self, feed: Feed, part: str, keeps: bool) -> Tensor:
        """The logits. It keeps the presents that have `part` in their names, or all the others."""
        outputs = Runner(self._decoder)(feed).outputs
        for name, x in outputs.items():
            if name.startswith(PRESENT) and (part in name) == keeps:
                self._known[PAST + name.removeprefix(PRESENT)] = x
        return outputs["logits"]
