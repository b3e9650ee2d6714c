"""Run the model, or a graph of it, and leave no mark on its tensors."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from quantize_tool.capture.copying import named_state
from quantize_tool.capture.dynamic import outputs_match
from quantize_tool.capture.holdings import Snapshot, containers_of, held_by
from quantize_tool.capture.refusals import ControlFlowError, explain_run, explain_substitute
from quantize_tool.capture.signature import CallSignature, Feed
from quantize_tool.capture.structure import map_leaves, tensors_in
from quantize_tool.capture.substitutes import Substitutes
from quantize_tool.capture.tracing import Trace
from quantize_tool.support.errors import InputError
from quantize_tool.support.seeding import seed_torch


class _SaveBeforeWriting(TorchDispatchMode):
    """Copies a tensor only when something is about to write to it, as most are never written."""

    supports_higher_order_operators = True

    def __init__(self, parameters: list[Tensor], saved: dict[Tensor, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._saved = saved
        self._owners: dict[int, list[Tensor]] = {}
        for parameter in parameters:
            self._owners.setdefault(parameter.untyped_storage().data_ptr(), []).append(parameter)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):
            raise ControlFlowError(func.name())
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            for target in tensors_in((args[:1], kwargs.get("out"))):
                for parameter in self._owners.pop(target.untyped_storage().data_ptr(), ()):
                    self._saved[parameter] = parameter.detach().clone()
        return func(*args, **kwargs)


class ModelProbe:
    """The private copy of a model, whose parameters share the memory of the user's."""

    def __init__(self, model: nn.Module, signature: CallSignature) -> None:
        self.model, self.signature = model, signature
        self.state, self.aliases = named_state(model)
        self._take_stock()

    def _take_stock(self) -> None:
        held = held_by(self.model).values()
        self._containers = containers_of(held)
        self._tensors = [x for x in held if isinstance(x, Tensor) and x.layout == torch.strided]

    @contextlib.contextmanager
    def restoring_attributes(self) -> Iterator[None]:
        """Undo what the block leaves in attributes, lists and dicts."""
        snapshot = Snapshot(self._containers)
        try:
            yield
        finally:
            snapshot.restore()

    @contextlib.contextmanager
    def _restoring_values(self) -> Iterator[None]:
        saved = {t: t.clone() for t in self.state.values() if not isinstance(t, nn.Parameter)}
        watched = [tensor for tensor in self._tensors if tensor not in saved]
        try:
            with _SaveBeforeWriting(watched, saved):
                yield
        finally:
            for tensor, values in saved.items():
                tensor.data.copy_(values)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Undo what the block writes: BatchNorm statistics, a clamped weight, a cache."""
        with self.restoring_attributes(), self._restoring_values():
            yield

    def call(self, feed: Feed, substitutes: Substitutes | None = None) -> Any:
        """The model's result, with the same random numbers as `call_trace` draws."""
        seed_torch(0)
        fresh = {name: x.clone() for name, x in feed.items()}
        return self.signature.call(self.model, fresh, substitutes)

    def call_trace(self, trace: Trace, feed: Feed) -> list[Tensor]:
        seed_torch(0)
        return trace.run(self.state, {name: x.clone() for name, x in feed.items()}, None)

    def result(self, feed: Feed, substitutes: Substitutes | None = None) -> Any:
        with torch.no_grad(), self.restoring():
            # Copies, as the model may return a tensor of its own that is about to be restored.
            result = self.call(feed, substitutes)
            return map_leaves(lambda _, x: x.clone() if isinstance(x, Tensor) else x, result)

    def outputs(self, feed: Feed) -> list[Tensor]:
        return tensors_in(self.result(feed))

    def trace_outputs(self, trace: Trace, feed: Feed) -> list[Tensor]:
        try:
            with torch.no_grad(), self.restoring():
                return [output.clone() for output in self.call_trace(trace, feed)]
        except ControlFlowError as error:  # On a size, torch.cond shows only in the graph.
            raise explain_run(error, "") from error

    def check_example(self, feed: Feed) -> None:
        """Refuse a model that does not run, or that the substitutes change."""
        shapes = ", ".join(f"{name} {list(x.shape)} {x.dtype}" for name, x in feed.items())
        if not all(tensor.numel() for tensor in feed.values()):
            raise InputError(f"The example inputs are empty ({shapes}). Give at least one row.")
        try:
            expected = tensors_in(
                self.result(feed, Substitutes(self.signature.widened, active=False))
            )
        except Exception as error:
            raise explain_run(error, shapes) from error
        substitutes = Substitutes(self.signature.widened)
        with contextlib.suppress(Exception):  # It ran a moment ago, so a substitute is the cause.
            if outputs_match(expected, tensors_in(self.result(feed, substitutes))):
                return
        if substitutes.first_use:
            raise explain_substitute(*substitutes.first_use)

    @torch.no_grad()
    def outdate_caches(self, feed: Feed, others: Iterable[Feed]) -> None:
        """Fill the model's caches for other sizes, or the graph would hold those for `feed`."""
        state = set(self.state.values())
        if all(tensor in state for tensor in self._tensors):
            return
        expected = self.outputs(feed)
        for other in others:
            snapshot = Snapshot(self._containers)
            with contextlib.suppress(Exception):  # The model does not take these sizes.
                with self._restoring_values():
                    self.call(other)
                self._take_stock()
                is_same_model = set(named_state(self.model)[0].values()) <= state
                if is_same_model and outputs_match(expected, self.outputs(feed)):
                    return
            snapshot.restore()
            self._take_stock()
