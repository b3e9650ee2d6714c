"""What a model holds beside its layers: caches, hooks, and what those hooks write into."""

import contextlib
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

Container = dict[Any, Any] | list[Any] | deque[Any]
CONTAINERS = (dict, list, deque)
_ATOMS = (type(None), int, float, str, bytes, type, logging.Logger, torch.dtype)


def is_copyable(value: Any) -> bool:
    """False for an imported module, a lock, an open file and the like."""
    known = (*_ATOMS, *CONTAINERS, tuple, set, Tensor, nn.Module, FunctionType, MethodType)
    if isinstance(value, known) or hasattr(type(value), "__deepcopy__"):
        return True
    try:
        value.__reduce_ex__(4)
    except Exception:  # Each library has its own way to refuse.
        return False
    return True


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, (*_ATOMS, Tensor, FunctionType)) or not is_copyable(value):
        return ()
    if hasattr(type(value), "__deepcopy__") and not isinstance(value, nn.Module):
        return ()  # It copies itself in its own way.
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | deque):
        return value
    if isinstance(value, MethodType):
        return (value.__self__,)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    return (vars(value),) if hasattr(value, "__dict__") else ()


def held_by(owner: Any) -> dict[int, Any]:
    """By id, the owner and all that a deep copy of it would meet."""
    found: dict[int, Any] = {}
    pending = [owner]
    while pending:
        if id(value := pending.pop()) not in found:
            found[id(value)] = value
            pending += _parts(value)
    return found


def closure_of(function: FunctionType) -> dict[int, Any]:
    """The variables that a function took from the one around it, by the number of their cell."""
    found = {}
    for number, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[number] = cell.cell_contents
    return found


def globals_of(function: FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}


def _outside(value: Any) -> Iterator[Any]:
    """What a function, or a module's class, can write to though the model does not hold it."""
    if isinstance(value, FunctionType):
        for seen in (*closure_of(value).values(), *globals_of(value).values()):
            yield seen
            if not isinstance(seen, type | nn.Module) and not callable(seen):
                for attributes in () if isinstance(seen, CONTAINERS) else _parts(seen):
                    yield attributes
                    yield from attributes.values() if isinstance(attributes, dict) else ()
    elif isinstance(value, nn.Module) and not type(value).__module__.startswith("torch."):
        for member in vars(type(value)).values():
            yield member
            yield from globals_of(member).values() if isinstance(member, FunctionType) else ()


def containers_of(held: Iterable[Any]) -> list[Container]:
    """Every list and dict in which running the model may leave something, attributes included."""
    found = {id(x): x for value in held for x in (value, *_outside(value))}
    return [value for value in found.values() if isinstance(value, CONTAINERS)]


def _entries(container: Container) -> list[Any]:
    if isinstance(container, dict):
        return [part for entry in container.items() for part in entry]
    return list(container)


class Snapshot:
    """The contents of containers at one moment."""

    def __init__(self, containers: Iterable[Container]) -> None:
        self._saved = [(container, _entries(container)) for container in containers]

    def restore(self) -> None:
        for container, before in self._saved:
            if list(map(id, _entries(container))) == list(map(id, before)):
                continue
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(before[::2], before[1::2], strict=True):
                    container[key] = value
            else:
                container.extend(before)
