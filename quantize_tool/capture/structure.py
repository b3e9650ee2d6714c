"""Tensors inside tuples, lists, dicts and dataclasses: take them out, and put them back."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of a named tensor in a structure."""

    name: str


def map_leaves(function: Callable[[str, Any], Any], value: Any, path: str = "") -> Any:
    """A copy of the structure with `function(path, leaf)` in place of each leaf."""

    def child(key: Any, item: Any) -> Any:
        return map_leaves(function, item, f"{path}_{key}" if path else str(key))

    if isinstance(value, Mapping):
        rebuilt = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            rebuilt[key] = child(key, item)
        return rebuilt
    if dataclasses.is_dataclass(value) and not isinstance(value, Slot | type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, child(field.name, getattr(value, field.name)))
        return record
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(child, value._fields, value))
    if isinstance(value, tuple | list):
        return type(value)([child(index, item) for index, item in enumerate(value)])
    return function(path, value)


def take_tensors(value: Any, prefix: str) -> tuple[Any, dict[str, Tensor]]:
    """The structure with slots in place of its tensors, and those tensors by name."""
    tensors: dict[str, Tensor] = {}

    def take(path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        name = path if path[:1].isalpha() else f"{prefix}_{path}".rstrip("_")
        while name in tensors:
            name += "_"
        tensors[name] = leaf
        return Slot(name)

    return map_leaves(take, value), tensors


def fill_tensors(template: Any, tensors: Mapping[str, Tensor]) -> Any:
    return map_leaves(lambda _, x: tensors[x.name] if isinstance(x, Slot) else x, template)


def tensors_in(value: Any) -> list[Tensor]:
    return list(take_tensors(value, "output")[1].values())
