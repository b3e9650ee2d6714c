"""Run the model, or a graph of it, and leave no mark on its tensors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from quantize_tool.capture.copying import named_state
from quantize_tool.capture.dynamic import outputs_match
from quantize_tool.capture.old_style import NEW_STYLE, is_old_style_call
from quantize_tool.capture.signature import CallSignature, Feed
from quantize_tool.capture.structure import tensors_in
from quantize_tool.capture.tracing import Trace
from quantize_tool.support.errors import InputError, first_line


class _SaveBeforeWriting(TorchDispatchMode):
    """Copies a parameter only when something is about to write to it, as most are never written."""

    def __init__(self, parameters: list[Tensor], saved: dict[Tensor, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._saved = saved
        self._owners: dict[int, list[Tensor]] = {}
        for parameter in parameters:
            self._owners.setdefault(parameter.untyped_storage().data_ptr(), []).append(parameter)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            for target in tensors_in((args[:1], kwargs.get("out"))):
                for parameter in self._owners.pop(target.untyped_storage().data_ptr(), ()):
                    self._saved[parameter] = parameter.detach().clone()
        return func(*args, **kwargs)


class Probe:
    """The private copy of a model, whose parameters share the memory of the user's."""

    def __init__(self, model: nn.Module, signature: CallSignature) -> None:
        self.model, self.signature = model, signature
        self.state, self.aliases = named_state(model)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Undo what the block writes: BatchNorm statistics, a clamped weight, a cache."""
        parameters: list[Tensor] = [t for t in self.state.values() if isinstance(t, nn.Parameter)]
        saved = {t: t.clone() for t in self.state.values() if not isinstance(t, nn.Parameter)}
        attributes = [vars(module) for module in self.model.modules()]
        attributes += [
            value for found in attributes for value in found.values() if type(value) is dict
        ]
        contents = [dict(found) for found in attributes]
        try:
            with _SaveBeforeWriting(parameters, saved):
                yield
        finally:
            for tensor, values in saved.items():
                tensor.data.copy_(values)
            for found, content in zip(attributes, contents, strict=True):
                found.clear()
                found.update(content)

    def call(self, feed: Feed) -> Any:
        """The model's result, with the same random numbers as `call_trace` draws."""
        torch.manual_seed(0)
        return self.signature.call(self.model, {name: x.clone() for name, x in feed.items()})

    def call_trace(self, trace: Trace, feed: Feed) -> list[Tensor]:
        torch.manual_seed(0)
        fresh = {name: x.clone() for name, x in feed.items()}
        return list(trace.module(*trace.operands(self.state, fresh, None)))

    def result(self, feed: Feed) -> Any:
        with torch.no_grad(), self.restoring():
            return self.call(feed)

    def outputs(self, feed: Feed) -> list[Tensor]:
        return tensors_in(self.result(feed))

    def trace_outputs(self, trace: Trace, feed: Feed) -> list[Tensor]:
        with torch.no_grad(), self.restoring():
            return self.call_trace(trace, feed)

    def check_example(self, feed: Feed) -> None:
        shapes = ", ".join(f"{name} {list(x.shape)} {x.dtype}" for name, x in feed.items())
        if not all(tensor.numel() for tensor in feed.values()):
            raise InputError(f"The example inputs are empty ({shapes}). Give at least one row.")
        try:
            with torch.no_grad(), self.restoring():
                first, second = ([x.clone() for x in tensors_in(self.call(feed))] for _ in range(2))
        except Exception as error:
            if is_old_style_call(error):
                raise InputError(f"The model calls an old-style Function. {NEW_STYLE}") from error
            raise InputError(
                f"The model does not run on inputs of this shape ({shapes}): {first_line(error)} "
                "Give inputs shaped like those it was trained on, with the batch axis."
            ) from error
        if not outputs_match(first, second):
            raise InputError(
                "In eval mode the model gives another result when it is called again, which a file "
                "cannot do. Pass its state in as an input, and return the new state."
            )
