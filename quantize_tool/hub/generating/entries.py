"""The calls to capture: an encoder, and a decoder's step with transformers' own cache classes."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from quantize_tool.capture.signature import Feed
from quantize_tool.decoding.module_steps import cache_keyword
from quantize_tool.inputs.libraries import import_library
from quantize_tool.runtime.steps import PAST, PRESENT

STATES, STATES_MASK = "encoder_hidden_states", "encoder_attention_mask"
#: The encoder's states whose keys and values a step gives. The saved file sets it by itself.
STATES_TO_CACHE = "states_to_cache"
_PARTS = ("key", "value")


def encoder(model: Any, feed: Feed) -> dict[str, Tensor]:
    return {"last_hidden_state": model.get_encoder()(**feed).last_hidden_state}


def takes_positions(model: Any) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def decoder_step(model: Any, feed: Feed) -> dict[str, Tensor]:
    """New tokens after a cache, for a model that is only a decoder."""
    cache = _cache_of(feed, "")
    tokens = {name: x for name, x in feed.items() if not name.startswith(PAST)}
    logits = model(**tokens, **{cache_keyword(model): cache}, use_cache=True).logits
    return {"logits": logits} | _presents({"": cache})


def step_after_encoder(model: Any, feed: Feed) -> dict[str, Tensor]:
    """New tokens after both caches; and, apart from those, the keys and values of some states."""
    transformers = import_library("transformers")

    def run(states: Tensor, mask: Tensor | None, own: Any, cross: Any) -> Any:
        return model(
            decoder_input_ids=feed["input_ids"],
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(states),
            attention_mask=mask,
            use_cache=True,
            **{cache_keyword(model): transformers.EncoderDecoderCache(own, cross)},
        ).logits

    # Only the projections of this pass stay in the graph, as nothing reads the rest.
    run(feed[STATES_TO_CACHE], None, _cache_of({}, ""), filled := _cache_of({}, ""))
    own, cross = _cache_of(feed, "decoder."), _cache_of(feed, "encoder.")
    logits = run(feed[STATES], feed.get(STATES_MASK), own, cross)
    return {"logits": logits} | _presents({"decoder.": own, "encoder.": filled})


def pasts_of(caches: Mapping[str, Any]) -> Feed:
    """The caches' tensors by their input names, layer by layer as the clients expect."""
    return {
        f"{PAST}{number}.{side}{part}": x
        for number, layers in enumerate(zip(*(c.layers for c in caches.values()), strict=True))
        for side, layer in zip(caches, layers, strict=True)
        for part, x in zip(_PARTS, (layer.keys, layer.values), strict=True)
    }


def _presents(caches: Mapping[str, Any]) -> dict[str, Tensor]:
    return {PRESENT + name.removeprefix(PAST): x for name, x in pasts_of(caches).items()}


def _cache_of(feed: Feed, side: str) -> Any:
    """A cache that drops nothing, since the clients take the position from its length.

    A sliding window is then in the mask alone.
    """
    cache, number = import_library("transformers").DynamicCache(), 0
    while f"{PAST}{number}.{side}key" in feed:
        keys, values = (feed[f"{PAST}{number}.{side}{part}"] for part in _PARTS)
        cache.update(keys, values, number)
        # Its own copy would be a step of the graph.
        cache.layers[number].keys, cache.layers[number].values = keys, values
        number += 1
    return cache
