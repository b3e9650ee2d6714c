"""Find the weights in a checkpoint, and load all of them or none."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from quantize_tool.inputs import limits
from quantize_tool.inputs.messages import Notify, elide, explained
from quantize_tool.support.errors import InputError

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
_MISMATCH_FIX = "Check --model, and give its constructor arguments with --model-arg KEY=VALUE."


def find_weights(saved: object, path: Path, notify: Notify) -> nn.Module | Mapping[str, Any]:
    """The module or state dict in a checkpoint, which may sit beside optimiser state and such."""
    found = _candidates(saved, ())
    if not found:
        raise InputError(
            f"{path} holds a {type(saved).__name__} with no model or weights in it. Save one with "
            "torch.save(model, path) or torch.save(model.state_dict(), path)."
        )
    usual = [keys for keys in found if all(key in _WEIGHT_KEYS for key in keys)]
    if not usual and len(found) > 1:
        raise InputError(
            f"{path} holds several sets of weights: {elide(map('.'.join, found), 6)}. Save the one "
            "to convert on its own, or under the key 'state_dict'."
        )
    keys = min(usual, key=lambda keys: [*map(_WEIGHT_KEYS.index, keys)], default=next(iter(found)))
    if keys:
        others = [".".join(other) for other in found if other != keys]
        unused = f", not those under {elide(others)}" if others else ""
        notify(f"Using the weights under '{'.'.join(keys)}' in {path}{unused}.")
    return found[keys]


def _candidates(
    value: object, keys: tuple[str, ...]
) -> dict[tuple[str, ...], nn.Module | Mapping[str, Any]]:
    if isinstance(value, nn.Module):
        return {keys: value}
    if not isinstance(value, Mapping) or len(keys) > 2:
        return {}
    entries = {key: item for key, item in value.items() if isinstance(key, str)}
    plain = [item for key, item in entries.items() if not key.endswith("_extra_state")]
    if plain and all(isinstance(item, Tensor) for item in plain):
        return {keys: entries}
    return {
        inner_keys: weights
        for key, item in entries.items()
        for inner_keys, weights in _candidates(item, (*keys, key)).items()
    }


def load_weights(module: nn.Module, saved: Mapping[str, Any], path: Path, notify: Notify) -> None:
    expected = module.state_dict(keep_vars=True)
    weights = _without_prefix(saved, expected.keys(), path, notify)
    _check_shapes(weights, expected, path)
    with explained(f"The weights in {path} do not load", _MISMATCH_FIX):
        result = module.load_state_dict(weights, strict=False)
    # safetensors stores a tied weight under only one of its names.
    loaded = {id(expected[key]) for key in weights if key in expected}
    missing = [key for key in result.missing_keys if id(expected.get(key)) not in loaded]
    problems = [
        f"{len(keys)} {what} ({elide(keys)})"
        for what, keys in (("missing", missing), ("not in the model", result.unexpected_keys))
        if keys
    ]
    if problems:
        raise InputError(
            f"The weights in {path} do not fit {type(module).__name__}: {'; '.join(problems)}. "
            f"{_MISMATCH_FIX}"
        )
    converted = {
        str(tensor.dtype).removeprefix("torch.")
        for key, tensor in weights.items()
        if isinstance(tensor, Tensor) and key in expected and tensor.dtype != expected[key].dtype
    }
    if converted:
        notify(f"Converted {elide(sorted(converted))} weights to float32.")


def _check_shapes(weights: Mapping[str, Any], expected: Mapping[str, Any], path: Path) -> None:
    for key, tensor in weights.items():
        wanted = expected.get(key)
        if not isinstance(tensor, Tensor) or not isinstance(wanted, Tensor):
            continue
        limits.check_tensor(f"{key} in {path}", tensor.shape, tensor.element_size())
        if not nn.parameter.is_lazy(wanted) and tensor.shape != wanted.shape:
            raise InputError(
                f"{key} has shape {tuple(tensor.shape)} in {path} but {tuple(wanted.shape)} in "
                f"the model. {_MISMATCH_FIX}"
            )


def _without_prefix(
    saved: Mapping[str, Any], expected: Collection[str], path: Path, notify: Notify
) -> dict[str, Any]:
    """Undo what DataParallel, torch.compile and training wrappers do to the names."""
    weights = dict(saved)
    if any("._orig_mod." in key for key in weights) and not any(
        "_orig_mod." in k for k in expected
    ):
        weights = {key.replace("._orig_mod.", "."): value for key, value in weights.items()}
        notify("Removed torch.compile's '_orig_mod.' from inside the weight names.")
    matches = Counter(
        key[:start]
        for key in weights
        for start in (0, *(index + 1 for index, char in enumerate(key) if char == "."))
        if key[start:] in expected
    )
    most = max(matches.values(), default=0)
    if matches[""] == most:
        return weights
    best = [prefix for prefix, count in matches.items() if count == most]
    if len(best) > 1:
        if most < len(expected):
            return weights
        raise InputError(
            f"{path} holds several sets of weights that fit the model, under {elide(best)}. Point "
            "--model at the class that holds them all, or save one set on its own."
        )
    prefix = best[0]
    notify(f"Removed the prefix '{prefix}' from the weight names.")
    if outside := [key for key in weights if not key.startswith(prefix)]:
        notify(f"Left out {len(outside)} tensor(s) outside '{prefix}': {elide(outside)}.")
    return {key[len(prefix) :]: value for key, value in weights.items() if key.startswith(prefix)}
