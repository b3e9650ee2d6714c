"""The user's own metric, loss and decoder: found, made to name their faults, and tried."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.running import Runner, structured
from quantize_tool.inputs.user_code import import_object
from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError, first_line
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option
from quantize_tool.tasks.detection_decoding import Decoder
from quantize_tool.training.settings import Settings

Function = Callable[[Any, Tensor], Any]


def user_metric(given: Function | str | None, listener: Listener) -> Function | None:
    def is_number(value: Any) -> bool:
        return isinstance(value, numbers.Real) or _is_scalar(value)

    return _checked(str(Option("metric")), given, is_number, "one number", listener)


def user_loss(given: Function | str | None, listener: Listener) -> Function | None:
    return _checked(str(Option("loss")), given, _is_scalar, "a tensor of one number", listener)


def user_decoder(given: Callable[..., Any] | str | None, listener: Listener) -> Decoder | None:
    if given is None:
        return None
    return Decoder(*_found(str(Option("decode")), given, "(outputs, size)", listener))


def _found(
    option: str, given: Callable[..., Any] | str, parameters: str, listener: Listener
) -> tuple[Callable[..., Any], str]:
    """The function, and what messages call it."""
    function = import_object(given, listener.note).value if isinstance(given, str) else given
    name = f"{option} {given}" if isinstance(given, str) else option
    if not callable(function) or isinstance(function, type):
        raise InputError(f"{name} is no function. Give one that takes {parameters}.")
    return function, name


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _checked(
    option: str,
    given: Function | str | None,
    is_valid: Callable[[Any], bool],
    wanted: str,
    listener: Listener,
) -> Function | None:
    if given is None:
        return None
    function, name = _found(option, given, "(outputs, labels)", listener)

    @functools.wraps(function, updated=())
    def call(outputs: Any, labels: Tensor) -> Any:
        try:
            value = function(outputs, labels)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{name} failed ({first_line(error)}). It is called with what the model returns "
                f"({_described(outputs)}) and the labels ({_described(labels)})."
            ) from error
        if not is_valid(value):
            raise InputError(f"{name} returned {_described(value)}. It must return {wanted}.")
        return value.reshape(()) if isinstance(value, Tensor) else value

    return call


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def try_functions(
    reference: QuantizedModel,
    settings: Settings,
    scored: FeedBatch | None,
    trained_on: FeedBatch | None,
) -> None:
    """Call both on the float model, so that a fault shows before any fitting. None: no labels."""
    if settings.metric is not None:
        if scored is None or scored.labels is None:
            raise InputError(
                f"{Option('metric')} needs labels, and the rows that are scored have none."
            )
        with torch.no_grad():
            outputs = structured(reference, Runner(reference)(scored.feed).outputs)
            value = float(settings.metric(outputs, scored.labels))
        if not math.isfinite(value):
            raise InputError(
                f"{Option('metric')} returned {value} for the float model, which is no number."
            )
    if settings.loss is not None:
        if trained_on is None or trained_on.labels is None:
            raise InputError(f"{Option('loss')} needs labels, and {Option('data')} has none.")
        _try_loss(reference, settings.loss, trained_on.feed, trained_on.labels)


def _try_loss(
    reference: QuantizedModel, loss: Function, feed: dict[str, Tensor], labels: Tensor
) -> None:
    with torch.no_grad():
        outputs = Runner(reference)(feed).outputs
    with torch.enable_grad():
        leaves = {n: y.clone().requires_grad_(y.is_floating_point()) for n, y in outputs.items()}
        value = loss(structured(reference, {n: y.clone() for n, y in leaves.items()}), labels)
    if not value.isfinite():
        raise InputError(f"{Option('loss')} returned {float(value.detach())} for the float model.")
    if not value.requires_grad:
        raise InputError(
            f"{Option('loss')} has no gradient. Compute it from the outputs, in torch."
        )
