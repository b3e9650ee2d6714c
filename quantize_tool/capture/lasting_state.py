"""Find state that lasts from one call to the next, which a file cannot keep."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.capture.dynamic import outputs_match
from quantize_tool.capture.holdings import held_by
from quantize_tool.capture.probing import ModelProbe
from quantize_tool.capture.refusals import place_of_write
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.structure import tensors_in
from quantize_tool.support.errors import InputError

_Marks = dict[tuple[str, str], str]


def _marks(model: nn.Module) -> _Marks:
    """By module and attribute, a text that changes when the attribute's contents do."""

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.detach().sum().item()
        return len(value) if isinstance(value, list | deque | dict) else value

    return {
        (name, attribute): str([mark(part) for part in held_by(value).values()])
        for name, module in model.named_modules()
        for attribute, value in (vars(module) | module._buffers).items()
        if attribute not in _EVERY_MODULE and not callable(value)
    }


_EVERY_MODULE = frozenset(vars(nn.Module()))


def _other_values(feed: Feed) -> Feed:
    """Other valid inputs: floats halved and tokens reversed. Lengths and offsets stay."""
    return {
        name: x * 0.5 if x.is_floating_point() else x.flip(-1) if x.ndim > 1 else x
        for name, x in feed.items()
    }


@torch.no_grad()
def refuse_lasting_state(probe: ModelProbe, feed: Feed) -> None:
    """Raise if a call gives another result after one on other inputs."""
    with probe.restoring():
        first = [x.clone() for x in tensors_in(probe.call(feed))]
        try:
            probe.call(_other_values(feed))
        except Exception:  # The model does not take these values.
            probe.call(feed)
        if outputs_match(first, tensors_in(probe.call(feed))):
            return
        before = _marks(probe.model)
        probe.call(_other_values(feed))
        changed = [key for key, mark in _marks(probe.model).items() if before.get(key) != mark]
    places = (
        f"{'.'.join(filter(None, key))}{place_of_write(probe.model.get_submodule(key[0]), key[1])}"
        for key in changed[:2]
    )
    cause = f" It keeps {' and '.join(places)}." if changed else ""
    raise InputError(
        "In eval mode the model gives another result when it is called again, which a file "
        f"cannot do.{cause} Pass its state in as an input, and return the new state."
    )
