"""Build the architecture that `model` names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from quantize_tool.inputs.messages import Notify, explained
from quantize_tool.inputs.models.hugging_face import load_hugging_face
from quantize_tool.inputs.models.source import LoadedModel
from quantize_tool.inputs.models.vision_libraries import load_timm, load_torchvision
from quantize_tool.inputs.user_code import UserObject
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option


def load_library_model(
    spec: str, arguments: Mapping[str, Any], *, pretrained: bool, trust: bool, notify: Notify
) -> LoadedModel:
    library, _, name = spec.partition(":")
    if not name:
        raise InputError(f"'{spec}' names no model. Write {library}:NAME.")
    if library == "hf":
        loaded = load_hugging_face(
            name, arguments, pretrained=pretrained, trust=trust, notify=notify
        )
    elif library == "timm":
        loaded = load_timm(name, arguments, pretrained=pretrained)
    else:
        loaded = load_torchvision(name, arguments, pretrained=pretrained, notify=notify)
    return replace(loaded, stem=re.sub(r"[^\w.-]+", "_", name.rstrip("/").rpartition("/")[2]))


def instantiate(spec: str, found: UserObject, arguments: Mapping[str, Any]) -> LoadedModel:
    """The model from a class, from a function that builds one, or as it is."""
    module = found.value
    if isinstance(module, nn.Module):
        if arguments:
            raise InputError(
                f"{spec} is already built, so it takes no {Option('model_arg')}. Remove it."
            )
    elif callable(module):
        fix = f"Give its constructor arguments with {Option('model_arg', 'KEY=VALUE')}."
        with explained(f"Cannot build {spec}", fix):
            module = module(**arguments)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{spec} gives a {type(module).__name__}. Name an nn.Module, its class, or a function "
            "that returns one."
        )
    return LoadedModel(module, files=found.files)
