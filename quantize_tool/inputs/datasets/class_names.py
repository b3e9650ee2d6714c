"""Turn class names, from folders or a label column, into the model's class indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.support.errors import InputError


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
            f"{elide(repr(name) for name in found if name not in indices)}. Rename or remove them; "
            f"the model's are {elide(model_names, 6)}."
        )
    else:
        names, indices = found, {name: index for index, name in enumerate(found)}
        unmatched = " None matches the model's own class names." if model_names else ""
        order = elide((f"{index}={name}" for index, name in enumerate(found)), 6)
        notify(f"{source}: numbered the classes in alphabetical order: {order}.{unmatched}")
    return torch.tensor([indices[label] for label in labels]), names


def unify_spellings(labels: Sequence[str], source: str, notify: Notify) -> list[str]:
    """Typed by hand, one class may be both Spam and spam. The commonest spelling stands for all."""
    usual: dict[str, str] = {}
    counted = Counter(labels).most_common()
    unified = {name: usual.setdefault(_simplified(name), name) for name, _ in counted}
    if merged := [f"'{name}' as '{kept}'" for name, kept in unified.items() if name != kept]:
        notify(f"{source}: read the label {elide(merged)}.")
    return [unified[label] for label in labels]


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
    if len(name) == 1:  # In a set of characters, A and a are two classes.
        return name
    plain = unicodedata.normalize("NFKC", name).casefold().replace("_", " ")
    return " ".join(plain.removesuffix(".").split())
