"""Made-up tokens on which cached steps have to equal a whole pass."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantize_tool.capture.signature import Feed
from quantize_tool.inputs.datasets.source import FITTED_TOKENS
from quantize_tool.inputs.models.generating import context_length
from quantize_tool.runtime.steps import Steps
from quantize_tool.support.errors import InputError

#: From an encoder's inputs and tokens, the logits at some positions, with no cache.
WholePass = Callable[
    [Mapping[str, NDArray[Any]], NDArray[np.int64], list[int]], NDArray[np.float32]
]

_PROMPT, _PADDING, _SOURCE = 6, 2, 9
#: Tokens that are given one by one, after the prompt and at the end.
_FIRST_STEPS, _LAST_STEPS = 2, 6
_CHUNK, _LONGEST = 256, 8192
_MOST_LOGITS = 1 << 28


@dataclass(frozen=True)
class Rehearsal:
    """Two rows, longer than those of a fit, whose last steps cross any sliding window's edge.

    The second row is padded: a decoder's on the left, or else the encoder's on the right.
    """

    tokens: Tensor
    #: Empty for a model without an encoder.
    sources: Feed
    vocabulary: int

    @classmethod
    def of(cls, model: Any, feature_extractor: Any) -> Self:
        config, generator = model.config.get_text_config(decoder=True), torch.Generator()
        window = getattr(config, "sliding_window", None) or 0
        length = max(FITTED_TOKENS + 2 * _LAST_STEPS, window + _PADDING + _LAST_STEPS // 2)
        length = min(length, context_length(model.config) or length, _LONGEST)
        words = model.get_output_embeddings().weight.shape[0]
        tokens = torch.randint(words, (2, length), generator=generator.manual_seed(0))
        if not model.config.is_encoder_decoder:
            return cls(tokens, {}, words)
        if model.main_input_name == "input_ids":
            known = model.get_input_embeddings().weight.shape[0]
            source = torch.randint(known, (2, _SOURCE), generator=generator)
            mask = torch.arange(_SOURCE) < torch.tensor([[_SOURCE], [_SOURCE - _PADDING]])
            return cls(tokens, {"input_ids": source, "attention_mask": mask.long()}, words)
        if feature_extractor is None:
            raise InputError("It came with no feature extractor. Save one beside it.")
        rate = feature_extractor.sampling_rate
        noise = list(0.1 * torch.randn(2, rate, generator=generator).numpy())
        found = feature_extractor(noise, sampling_rate=rate, return_tensors="pt")
        return cls(tokens, {model.main_input_name: found[model.main_input_name].float()}, words)

    def for_one_step(self) -> Self:
        """As much of it as a file can give all the logits of."""
        return replace(self, tokens=self.tokens[:, : _MOST_LOGITS // self.vocabulary])

    def other_encoder_feeds(self) -> list[Feed]:
        """Shorter and longer, where the length is free."""
        if "input_ids" not in self.sources:
            return [self.sources] * 2
        longer = {name: x.repeat(1, 3) for name, x in self.sources.items()}
        return [{name: x[:, :1] for name, x in self.sources.items()}, longer]

    def gaps(self, steps: Steps, whole_pass: WholePass) -> NDArray[np.float32]:
        """At each compared position, the logits' difference over their change between positions.

        `whole_pass` sees each row alone and without its padding.
        """
        tokens, sources = self.tokens.numpy(), {n: x.numpy() for n, x in self.sources.items()}
        length, padding = tokens.shape[1], (0, 0 if sources else _PADDING)
        mask = (np.arange(length) >= np.array(padding)[:, None]).astype(np.int64)
        expected, ends = [], list(self._ends())
        for row, skipped in enumerate(padding):
            real = sources["attention_mask"][row] == 1 if "attention_mask" in sources else None
            alone = {
                n: (x[row] if real is None else x[row, real])[None] for n, x in sources.items()
            }
            positions = [end - 1 - skipped for end in ends]
            expected.append(whole_pass(alone, tokens[row : row + 1, skipped:], positions))
        steps.start(sources)
        parts = (slice(*pair) for pair in itertools.pairwise([0, *ends]))
        found = np.stack([steps.step(tokens[:, p], mask[:, p])[:, -1].copy() for p in parts], 1)
        # A shift of all of a position's logits changes nothing.
        found, wanted = (x - x.mean(2, keepdims=True) for x in (found, np.concatenate(expected)))
        change = (wanted - wanted.mean(1, keepdims=True)).std()
        return np.asarray((found - wanted).std(2) / change, np.float32)

    def _ends(self) -> Iterator[int]:
        """Where each step ends."""
        length = self.tokens.shape[1]
        first = range(_PROMPT, _PROMPT + _FIRST_STEPS + 1)
        last = range(length - _LAST_STEPS, length + 1)
        ends = {*first, *range(_CHUNK, length, _CHUNK), *last}
        return iter(sorted(end for end in ends if min(_PROMPT, length) <= end <= length))
