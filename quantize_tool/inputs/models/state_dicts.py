"""Load a state dict into a model: all of it, or none."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from quantize_tool.inputs import limits
from quantize_tool.inputs.messages import Notify, elide, explained
from quantize_tool.inputs.models.checkpoint_keys import weights_under
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_COMPILED = "._orig_mod."


def load_weights(module: nn.Module, saved: Mapping[str, Any], path: Path, notify: Notify) -> None:
    expected = module.state_dict(keep_vars=True)
    for key, tensor in saved.items():
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            limits.check_tensor(f"{key} in {path}", tensor.shape, tensor.element_size())
    weights: Any = weights_under(saved, "")
    _undo_compile(weights, expected.keys(), notify)
    _apply_pruning_masks(weights, expected.keys(), path, notify)
    weights = _without_prefix(weights, expected.keys(), path, notify)
    if not weights._metadata and weights.keys() == expected.keys():
        # safetensors drops the layers' versions, without which some refuse to load.
        weights._metadata = getattr(expected, "_metadata", {})
    try:
        with explained(f"The weights in {path} do not load", _mismatch_fix()):
            result = module.load_state_dict(weights, strict=False)
    except InputError:
        _check_shapes(weights, expected, path)  # Not before: a layer may adapt to an old version.
        raise
    _record_lazy_sizes(module)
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
            f"{_mismatch_fix()}"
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
        if nn.parameter.is_lazy(tensor):
            raise InputError(
                f"{key} in {path} has no values: its lazy layer never ran. Save the trained model."
            )
        if not nn.parameter.is_lazy(wanted) and tensor.shape != wanted.shape:
            raise InputError(
                f"{key} has shape {tuple(tensor.shape)} in {path} but {tuple(wanted.shape)} in "
                f"the model. {_mismatch_fix()}"
            )


def _record_lazy_sizes(module: nn.Module) -> None:
    """Set the input sizes of lazy layers, which go on stating 0 after they get their weights."""
    for layer in module.modules():
        if not isinstance(layer, LazyModuleMixin) or layer.has_uninitialized_params():
            continue
        if isinstance(layer, nn.Linear):
            layer.in_features = layer.weight.shape[1]
        elif isinstance(layer, nn.modules.conv._ConvNd):
            outer, inner = layer.weight.shape[:2]
            layer.in_channels = outer if layer.transposed else inner * layer.groups


def _undo_compile(weights: Any, expected: Collection[str], notify: Notify) -> None:
    if any(_COMPILED in key for key in weights) and not any("_orig_mod." in k for k in expected):
        for key in list(weights):
            weights[key.replace(_COMPILED, ".")] = weights.pop(key)
        # The inner layer comes after its wrapper, so its version is the one that stays.
        versions = weights._metadata.items()
        weights._metadata = {f"{k}.".replace(_COMPILED, ".").rstrip("."): v for k, v in versions}
        notify("Removed torch.compile's '_orig_mod.' from inside the weight names.")


def _apply_pruning_masks(
    weights: dict[str, Any], expected: Collection[str], path: Path, notify: Notify
) -> None:
    """Multiply each NAME_orig by its NAME_mask, as torch.nn.utils.prune saves a weight."""
    masks_in_model = tuple(f".{key}" for key in expected if key.endswith("_mask"))
    names = [key.removesuffix("_orig") for key in weights if key.endswith("_orig")]
    pruned = [
        name
        for name in names
        if f"{name}_mask" in weights and not f".{name}_mask".endswith(masks_in_model)
    ]
    for name in pruned:
        with explained(f"The pruning mask of {name} in {path} does not fit", "Save it again."):
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
    if pruned:
        notify(f"Applied the pruning masks of {len(pruned)} tensor(s): {elide(pruned)}.")


def _without_prefix(
    weights: Mapping[str, Any], expected: Collection[str], path: Path, notify: Notify
) -> Mapping[str, Any]:
    """Undo what DataParallel, torch.compile and training wrappers do to the names."""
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
            f"{path} holds several sets of weights that fit the model, under {elide(best)}. "
            f"Choose one with {Option('weights_key')}, or point {Option('model')} at the class "
            "that holds them all."
        )
    prefix = best[0]
    notify(f"Removed the prefix '{prefix}' from the weight names.")
    if outside := [key for key in weights if not key.startswith(prefix)]:
        notify(f"Left out {len(outside)} tensor(s) outside '{prefix}': {elide(outside)}.")
    return weights_under(weights, prefix)


def _mismatch_fix() -> str:
    return (
        f"Check {Option('model')}, and give its constructor arguments with "
        f"{Option('model_arg', 'KEY=VALUE')}."
    )
