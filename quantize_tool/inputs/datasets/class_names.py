"""Turn class names, from folders or a label column, into the model's class indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.libraries import imagenet_names
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_WORDNET_ID = r"n\d{8}"
_IMAGENET_CLASSES = 1000


def index_labels(
    labels: Sequence[str],
    options: DataOptions,
    source: str,
    notify: Notify,
    own_order: list[str] | None = None,
) -> tuple[Tensor, list[str]]:
    """Each label's index, and the class names in index order.

    Labels that match none of the model's names are numbered in the set's `own_order`, or else
    alphabetically, unless the user gave those names.
    """
    found, model_names = sorted(set(labels)), options.class_names
    if own_order and model_names and _are_one_list(own_order, model_names):
        indices = {name: own_order.index(name) for name in found}
    else:
        indices = _match(found, model_names or [], source)
    if not indices and _are_imagenet_ids(found, model_names, options.outputs):
        with_ids = imagenet_names("imagenet-1k", f"Matching the WordNet IDs in {source}")
        if indices := _match(found, with_ids, source):
            model_names = model_names or with_ids
            notify(f"{source}: matched the WordNet IDs to ImageNet's {len(with_ids)} classes.")
    if model_names and len(indices) == len(found):
        names = model_names
    elif model_names and (indices or options.are_classes_given):
        raise InputError(
            f"{source} has classes that the model does not: "
            f"{elide(repr(name) for name in found if name not in indices)}. Rename or remove "
            f"them, or list all in the model's order with {Option('classes')}. The model's are "
            f"{elide(model_names, 6)}."
        )
    else:
        names = own_order or found
        indices = {name: index for index, name in enumerate(names)}
        unmatched = " None matches the model's own class names." if model_names else ""
        order = elide((f"{index}={name}" for index, name in enumerate(names)), 6)
        how = "its own" if own_order else "alphabetical"
        notify(f"{source}: numbered the classes in {how} order: {order}.{unmatched}")
    return torch.tensor([indices[label] for label in labels]), names


def unify_spellings(labels: Sequence[str], source: str, notify: Notify) -> list[str]:
    """The labels with each class in its commonest spelling, as one may be both Spam and spam."""
    labels = [unicodedata.normalize("NFC", label) for label in labels]
    usual: dict[str, str] = {}
    counted = Counter(labels).most_common()
    unified = {name: usual.setdefault(_simplified(name), name) for name, _ in counted}
    if merged := [f"'{name}' as '{kept}'" for name, kept in unified.items() if name != kept]:
        notify(f"{source}: read the label {elide(merged)}.")
    return [unified[label] for label in labels]


def _are_one_list(names: list[str], model_names: list[str]) -> bool:
    """Whether they differ only in how a few are spelt, as "tv" and "tvmonitor" do."""
    if not len(names) == len(set(names)) == len(model_names):
        return False
    ours, theirs = ([*map(_simplified, each)] for each in (names, model_names))
    others = [name for name, other in zip(ours, theirs, strict=True) if name != other]
    return len(others) <= len(names) / 5 and not set(others) & set(theirs)


def _are_imagenet_ids(found: list[str], model_names: list[str] | None, outputs: int | None) -> bool:
    """Whether the labels are some of ImageNet's WordNet IDs. All of them would sort rightly."""
    is_imagenet = (len(model_names) if model_names else outputs) == _IMAGENET_CLASSES
    if not is_imagenet or len(found) == _IMAGENET_CLASSES:
        return False
    has_own_classes = model_names is not None and "tench" not in model_names[0]
    return not has_own_classes and all(re.fullmatch(_WORDNET_ID, name) for name in found)


def _match(found: list[str], model_names: list[str], source: str) -> dict[str, int]:
    """The index of each name that the model has: by whole name, first synonym, then the others."""
    ranks: list[dict[str, set[int]]] = [{} for _ in range(5)]
    for index, name in enumerate(model_names):
        # ImageNet classes go by "n01440764 tench, Tinca tinca", or by any part of that.
        *wordnet_id, whole = re.split(rf"(?<=^{_WORDNET_ID}) ", name)
        synonyms = whole.split(",")
        exact = [name, whole, *wordnet_id], synonyms[:1]
        loose = (map(_simplified, each) for each in (*exact, synonyms))
        for rank, aliases in zip(ranks, (*exact, *loose), strict=True):
            for alias in aliases:
                rank.setdefault(alias, set()).add(index)
    indices = {}
    for name in found:
        spellings = [name] * 2 + [_simplified(name)] * 3
        matches = (rank.get(spelling) for rank, spelling in zip(ranks, spellings, strict=True))
        classes = sorted(next(filter(None, matches), ()))
        if len(classes) > 1:
            listed = " or ".join(f"{index} ({model_names[index]})" for index in classes)
            raise InputError(
                f"'{name}' in {source} may be class {listed}. Name it in full or by its WordNet "
                "ID, or leave it out."
            )
        if classes:
            indices[name] = classes[0]
    return indices


def _simplified(name: str) -> str:
    if len(name) == 1:  # In a set of characters, A and a are two classes.
        return name
    plain = unicodedata.normalize("NFKC", name).casefold().replace("_", " ")
    return " ".join(plain.removesuffix(".").split())
