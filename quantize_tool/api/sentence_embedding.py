"""Give a text encoder the output `sentence_embedding`, after its own outputs."""

import copy
import inspect
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from quantize_tool.capture.structure import take_tensors
from quantize_tool.inputs.models.sentence_head import POOLINGS, Dense, Normalize, SentenceHead
from quantize_tool.support.batches import PADDING_MASK
from quantize_tool.support.errors import InputError

OUTPUT = "sentence_embedding"
#: The key under which a checkpoint's metadata describes the head.
METADATA_KEY = "sentence_head"
_PLAIN_LAYERS = {
    layer.__name__: layer
    for layer in (Normalize, nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}


def with_head(model: nn.Module, head: SentenceHead) -> nn.Module:
    """A model that shares the given one's layers, and keeps their names."""
    extended = copy.copy(model)
    for name, value in vars(model).items():
        if name.startswith("_") and isinstance(value, dict):
            vars(extended)[name] = copy.copy(value)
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


def describe(head: SentenceHead) -> dict[str, Any]:
    """The head's architecture as JSON. Its weights are saved with the model's."""

    def layer(module: nn.Module) -> Any:
        if not isinstance(module, Dense):
            return type(module).__name__
        linear, has_bias = module.linear, module.linear.bias is not None
        return [linear.in_features, linear.out_features, has_bias, layer(module.activation)]

    return {"poolings": list(head.poolings), "layers": list(map(layer, head.layers))}


def with_saved_head(model: nn.Module, metadata: Mapping[str, Any]) -> nn.Module:
    """The architecture with the head that a checkpoint's metadata describes, if it has one."""
    saved = metadata.get(METADATA_KEY)
    if saved is None or hasattr(model, METADATA_KEY):
        return model

    def layer(described: Any) -> nn.Module:
        if isinstance(described, str):
            plain: nn.Module = _PLAIN_LAYERS[described]()
            return plain
        inputs, outputs, has_bias, activation = described
        return Dense(nn.Linear(inputs, outputs, has_bias), layer(activation))

    try:
        if not set(saved["poolings"]) <= POOLINGS.keys():
            raise KeyError(saved["poolings"])
        head = SentenceHead(saved["poolings"], list(map(layer, saved["layers"])))
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError("The checkpoint's sentence head is damaged. Convert again.") from error
    return with_head(model, head)
