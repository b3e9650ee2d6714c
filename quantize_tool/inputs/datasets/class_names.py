"""Turn class names, from folders or a label column, into the model's class indices."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from quantize_tool.errors import InputError
from quantize_tool.inputs.messages import Notify, some


def index_labels(
    labels: Sequence[str], model_names: list[str] | None, source: str, notify: Notify
) -> tuple[Tensor, list[str]]:
    """Each label's index, and the class names in index order."""
    found = sorted(set(labels))
    indices = _match(found, model_names or [])
    if model_names and len(indices) == len(found):
        names = model_names
    elif model_names and indices:
        raise InputError(
            f"{source} has classes that the model does not: "
            f"{some(repr(name) for name in found if name not in indices)}. Rename or remove them; "
            f"the model's are {some(model_names, 6)}."
        )
    else:
        names, indices = found, {name: index for index, name in enumerate(found)}
        unmatched = " None matches the model's own class names." if model_names else ""
        order = some((f"{index}={name}" for index, name in enumerate(found)), 6)
        notify(f"{source}: numbered the classes in alphabetical order: {order}.{unmatched}")
    return torch.tensor([indices[label] for label in labels]), names


def _match(found: list[str], model_names: list[str]) -> dict[str, int]:
    exact = {name: index for index, name in enumerate(model_names)}
    loose: dict[str, int] = {}
    for index, name in enumerate(model_names):
        # ImageNet classes go by "n01440764 tench, Tinca tinca", or by any part of that.
        for alias in (name, *re.split(r",|(?<=^n\d{8}) ", name)):
            loose.setdefault(_simplified(alias), index)
    matched = {name: exact.get(name, loose.get(_simplified(name))) for name in found}
    return {name: index for name, index in matched.items() if index is not None}


def _simplified(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())
