"""`Steps` on a Hugging Face model itself."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantize_tool.support.products import FasterProducts


def cache_keyword(model: Any) -> str:
    """What the model calls its cache, which depends on the release of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def mask_and_positions(
    earlier: Tensor | None, tokens: NDArray[np.int64], mask: NDArray[np.int64] | None
) -> tuple[Tensor, Tensor]:
    """The mask of all tokens so far, and the new ones' positions, in which padding has no part."""
    new = torch.from_numpy(np.ones_like(tokens) if mask is None else mask)
    whole = new if earlier is None else torch.cat([earlier, new], 1)
    return whole, (whole.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]


class ModuleSteps:
    def __init__(self, model: Any) -> None:
        self._model, self._parameters = model, inspect.signature(model.forward).parameters
        self._tokens = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        self._carried: dict[str, Any] = {}

    @torch.no_grad()
    def start(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        self._carried, feed = {}, _tensors(inputs)
        if feed:
            with FasterProducts():
                self._carried["encoder_outputs"] = self._model.get_encoder()(**feed)
            self._carried["attention_mask"] = feed.get("attention_mask")

    @torch.no_grad()
    def step(
        self, tokens: NDArray[np.int64], mask: NDArray[np.int64] | None = None
    ) -> NDArray[np.float32]:
        carried, keyword = self._carried, cache_keyword(self._model)
        if not self._model.config.is_encoder_decoder:
            whole, positions = mask_and_positions(carried.get("attention_mask"), tokens, mask)
            carried["attention_mask"] = whole
            if "position_ids" in self._parameters:
                carried["position_ids"] = positions
        with FasterProducts():
            result = self._model(**_tensors({self._tokens: tokens}), **carried, use_cache=True)
        carried[keyword] = getattr(result, keyword)
        return np.asarray(result.logits.numpy(), np.float32)

    @torch.no_grad()
    def whole_pass(
        self, inputs: Mapping[str, NDArray[Any]], tokens: NDArray[np.int64], positions: list[int]
    ) -> NDArray[np.float32]:
        """The logits at these positions, with no cache."""
        feed = _tensors({**inputs, self._tokens: tokens})
        if "logits_to_keep" in self._parameters:  # All of them can take gigabytes.
            logits = self._model(**feed, use_cache=False, logits_to_keep=torch.tensor(positions))
            return np.asarray(logits.logits.numpy(), np.float32)
        logits = self._model(**feed, use_cache=False).logits
        return np.asarray(logits[:, positions].numpy(), np.float32)


def _tensors(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x) for name, x in arrays.items()}
