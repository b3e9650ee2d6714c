"""Leave out a Hugging Face encoder's pooler, where its output means nothing."""

import copy
import inspect
from dataclasses import replace

from torch import nn

from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.source import LoadedModel

PREFIX = "pooler."


def has_optional_pooler(model: nn.Module) -> bool:
    """Whether it has a pooler with weights, and also runs without it."""
    pooler = getattr(model, "pooler", None)
    is_optional = "add_pooling_layer" in inspect.signature(type(model).__init__).parameters
    return is_optional and isinstance(pooler, nn.Module) and bool(list(pooler.parameters()))


def without_pooler(model: nn.Module) -> nn.Module:
    """A model that shares the given one's other layers."""
    if not has_optional_pooler(model):
        return model
    model = sharing_layers(model)
    model.register_module("pooler", None)
    return model


def sharing_layers(model: nn.Module) -> nn.Module:
    """A copy that can gain or lose a layer or a hook."""
    copied = copy.copy(model)
    for name, value in vars(model).items():
        if name.startswith("_") and isinstance(value, dict):
            vars(copied)[name] = copy.copy(value)
    return copied


def without_idle_pooler(loaded: LoadedModel, notify: Notify) -> LoadedModel:
    if not has_optional_pooler(loaded.module):
        return loaded
    if loaded.sentence_head:
        notify("Left out pooler_output, which the sentence encoder does not use.")
    elif _is_untrained(loaded.module):
        notify("Left out pooler_output, as the pooler was never trained.")
    else:
        return loaded
    return replace(loaded, module=without_pooler(loaded.module))


def _is_untrained(model: nn.Module) -> bool:
    """Whether only the pooler's bias is still zero, where transformers starts it."""
    moved: dict[bool, list[bool]] = {True: [], False: []}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            moved[f"{name}.".startswith(PREFIX)].append(bool(layer.bias.any()))
    return moved[True] == [False] and any(moved[False])
