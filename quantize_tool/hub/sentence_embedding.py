"""Give a model the output of sentence-transformers' `encode` or `predict`, after its own."""

import inspect
from collections.abc import Collection, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from quantize_tool.capture.structure import take_tensors
from quantize_tool.inputs import LoadedModel
from quantize_tool.inputs.models import poolers
from quantize_tool.inputs.models.sentence_head import (
    ACTIVATIONS,
    SentenceHead,
)
from quantize_tool.support.batches import PADDING_MASK

OUTPUT, SCORES = "sentence_embedding", "scores"
#: The keys under which a checkpoint's metadata describes the head, or names the activation.
METADATA_KEY, _ACTIVATION_KEY = "sentence_head", "score_activation"


def with_own_output(
    loaded: LoadedModel, task: str | None, takes_tokens: bool
) -> tuple[LoadedModel, dict[str, Any]]:
    """The model to convert for `task`, and the metadata by which `as_saved` builds it again."""
    if name := loaded.score_activation:
        return replace(loaded, module=_with_scores(loaded.module, name)), {_ACTIVATION_KEY: name}
    if not takes_tokens or (task or (loaded.sentence_head and "embedding")) != "embedding":
        return loaded, {}
    head = loaded.sentence_head or SentenceHead()
    loaded = replace(loaded, module=with_head(loaded.module, head), sentence_head=head)
    return loaded, {METADATA_KEY: head.as_json()}


def as_saved(model: nn.Module, metadata: Mapping[str, Any], tensors: Collection[str]) -> nn.Module:
    """The architecture with the outputs of a converted model that has this metadata and tensors."""
    if not any(name.startswith(poolers.PREFIX) for name in tensors):
        model = poolers.without_pooler(model)
    if (name := str(metadata.get(_ACTIVATION_KEY))) in ACTIVATIONS:
        model = _with_scores(model, name)
    if metadata.get(METADATA_KEY) is None or hasattr(model, METADATA_KEY):
        return model
    return with_head(model, SentenceHead.from_json(metadata[METADATA_KEY]))


def _with_scores(model: nn.Module, activation: str) -> nn.Module:
    extended = poolers.sharing_layers(model)
    extended.register_forward_hook(partial(_add_scores, ACTIVATIONS[activation]()))
    return extended


def _add_scores(activation: nn.Module, model: nn.Module, args: Any, outputs: Any) -> Any:
    named = outputs if isinstance(outputs, MutableMapping) else take_tensors(outputs, "output")[1]
    logits = named["logits"] if "logits" in named else next(iter(named.values()))
    named[SCORES] = activation(logits).squeeze(1)
    return named


def with_head(model: nn.Module, head: SentenceHead) -> nn.Module:
    """A model that shares the given one's layers, and keeps their names."""
    extended = poolers.sharing_layers(model)
    extended.add_module(METADATA_KEY, head.eval())
    extended.register_forward_hook(_add_embedding, with_kwargs=True)
    return extended


def _add_embedding(model: nn.Module, args: Any, kwargs: dict[str, Any], outputs: Any) -> Any:
    named = take_tensors(outputs, "output")[1]
    states = next((y for y in named.values() if y.is_floating_point()), None)
    if states is None or states.ndim != 3 or OUTPUT in named:
        return outputs
    given = inspect.signature(model.forward).bind_partial(*args, **kwargs).arguments
    mask = given.get(PADDING_MASK, kwargs.get(PADDING_MASK))
    mask = torch.ones_like(states[..., 0]) if mask is None else mask
    extended = outputs if isinstance(outputs, MutableMapping) else named
    extended[OUTPUT] = model.get_submodule(METADATA_KEY)(states, mask)
    return extended
