"""Find the weights in a checkpoint."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

#: In order of preference, where a checkpoint has more than one.
_WEIGHT_KEYS = (
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "module",
    "net",
    "weights",
)
_Candidates = dict[tuple[str, ...], nn.Module | Mapping[str, Any]]


def find_weights(
    saved: object, path: Path, notify: Notify, wanted_key: str | None = None
) -> nn.Module | Mapping[str, Any]:
    """The module or state dict in a checkpoint, which may sit beside optimiser state and such."""
    found = _candidates(saved, ())
    if not found:
        raise InputError(
            f"{path} holds a {type(saved).__name__} with no model or weights in it. Save one with "
            "torch.save(model, path) or torch.save(model.state_dict(), path)."
        )
    if wanted_key:
        return _chosen(found, wanted_key, path, notify)
    usual = [keys for keys in found if all(key in _WEIGHT_KEYS for key in keys)]
    if not usual and len(found) > 1:
        raise InputError(
            f"{path} holds several sets of weights: {elide(map('.'.join, found), 6)}. Choose one "
            f"with {Option('weights_key')}."
        )
    keys = min(usual, key=lambda keys: [*map(_WEIGHT_KEYS.index, keys)], default=next(iter(found)))
    if keys:
        others = [".".join(other) for other in found if other != keys]
        unused = (
            f", not those under {elide(others)} ({Option('weights_key')} chooses)" if others else ""
        )
        notify(f"Using the weights under '{'.'.join(keys)}' in {path}{unused}.")
    return found[keys]


def _chosen(
    found: _Candidates, wanted_key: str, path: Path, notify: Notify
) -> nn.Module | Mapping[str, Any]:
    """The weights under a key of the checkpoint, a prefix of their names, or both in a row."""
    wanted = wanted_key.rstrip(".") + "."
    places = {"".join(f"{key}." for key in keys): weights for keys, weights in found.items()}
    matches = [weights for place, weights in places.items() if place.startswith(wanted)]
    for place, weights in places.items() if not matches else ():
        prefix = wanted.removeprefix(place)
        if isinstance(weights, Mapping) and (inner := weights_under(weights, prefix)):
            matches.append(inner)
        elif isinstance(weights, nn.Module):
            matches += [each for name, each in weights.named_modules() if f"{name}." == prefix]
    if len(matches) != 1:
        prefixes = (
            place + name.partition(".")[0]
            for place, weights in places.items()
            for name in (weights if isinstance(weights, Mapping) and len(places) == 1 else [""])
        )
        choices = elide(dict.fromkeys(each.rstrip(".") for each in prefixes), 8)
        raise InputError(
            f"{Option('weights_key', wanted_key)} matches {len(matches)} sets of weights in "
            f"{path}. Choose one of: {choices}."
        )
    notify(f"Using the weights under '{wanted_key}' in {path}.")
    return matches[0]


def weights_under(weights: Mapping[str, Any], prefix: str) -> "OrderedDict[str, Any]":
    """The weights whose names start with `prefix`, without it, and their layers' versions."""
    inner: Any = OrderedDict(
        (key.removeprefix(prefix), value)
        for key, value in weights.items()
        if key.startswith(prefix)
    )
    versions = getattr(weights, "_metadata", None)
    inner._metadata = {
        f"{layer}.".removeprefix(prefix).rstrip("."): version
        for layer, version in (versions.items() if isinstance(versions, Mapping) else ())
        if f"{layer}.".startswith(prefix)
    }
    return cast("OrderedDict[str, Any]", inner)


def _candidates(value: object, keys: tuple[str, ...]) -> _Candidates:
    if isinstance(value, nn.Module):
        return {keys: value}
    if not isinstance(value, Mapping) or len(keys) > 2:
        return {}
    entries = {key: item for key, item in value.items() if isinstance(key, str)}
    plain = [item for key, item in entries.items() if not key.endswith("_extra_state")]
    if plain and all(isinstance(item, Tensor) for item in plain):
        return {keys: value if len(entries) == len(value) else entries}
    return {
        inner_keys: weights
        for key, item in entries.items()
        for inner_keys, weights in _candidates(item, (*keys, key)).items()
    }
