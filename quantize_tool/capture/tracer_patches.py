"""Changes to torch's behaviour that last for one trace, so that more models can be captured."""

import builtins
import contextlib
import itertools
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten
#: A strided convolution's output has 7 terms, however deep it lies.
_MOST_TERMS = 60
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class DataAssignmentError(Exception):
    """Forward assigned to a tensor's `.data`."""


class DataAsDetach(TorchFunctionMode):
    """Reads `x.data` as `x.detach()`. Hand-written quantizers use it, and the tracer loses it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is not Tensor.data:
            return func(*args, **(kwargs or {}))
        if func.__name__ == "__get__":
            return args[0].detach()
        raise DataAssignmentError


class IntricateSizeError(Exception):
    """A tensor's size has become too long a formula of the input's sizes."""


class SimpleSizes(TorchFunctionMode):
    """Stops a trace whose sizes grow intricate, as padding computed at each stride makes them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for size in result.shape if isinstance(result, Tensor) else ():
            if isinstance(size, torch.SymInt) and _terms(size.node.expr) > _MOST_TERMS:
                raise IntricateSizeError
        return result


def _terms(formula: Any) -> int:
    return 1 + sum(map(_terms, formula.args))


class SeparateViews(TorchFunctionMode):
    """Gives a split's results as slices, since autograd refuses a write into the former."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parts, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name not in ("split", "split_with_sizes", "chunk", "unbind"):
            return parts
        position = 1 if name == "unbind" else 2
        axis = args[position] if len(args) > position else (kwargs or {}).get("dim", 0)
        if name == "unbind":
            return tuple(args[0].select(axis, index) for index in range(len(parts)))
        sizes = [part.shape[axis] for part in parts]
        spans = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
        return tuple(args[0].narrow(axis, start, size) for start, size in spans)


def writes_into_split(error: Exception) -> bool:
    return "returns multiple views" in str(error)


class LineFinder(TorchFunctionMode):
    """Keeps the stack of the last call to torch before the trace ruled out a size of the batch."""

    def __init__(self, batch: Any, rows: int, stack: list[traceback.FrameSummary]) -> None:
        """`batch` is the symbolic size, and `rows` the value that it cannot take."""
        super().__init__()
        self._symbol, self._rows, self._stack = batch.node.expr, rows, stack
        self._sizes: Any = batch.node.shape_env
        self._depth = len(traceback.extract_stack())

    def _is_ruled_out(self) -> bool:
        conditions = (guard.expr.subs(self._symbol, self._rows) for guard in self._sizes.guards)
        return any(not found.free_symbols and not found for found in conditions)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_ruled_out():
            self._stack[:] = traceback.extract_stack()[self._depth :]
        return func(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        if not self._is_ruled_out():
            self._stack.clear()


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """Turn off attention's fused path, which hides its layers when there are no gradients."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def symbolic_len() -> contextlib.AbstractContextManager[Any]:
    """Let `len` of a tensor be a symbol. The built-in insists on an int, which fixes the batch."""
    plain = builtins.len

    def length(value: Any, /) -> Any:
        return value.shape[0] if isinstance(value, Tensor) and value.ndim else plain(value)

    return mock.patch.object(builtins, "len", length)


def recurrent_shapes(x: Tensor, state: Any, *options: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = options
    states = [state] if isinstance(state, Tensor) else state
    steps, rows = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    output = x.new_empty(steps, rows, states[0].shape[-1] * (1 + bidirectional))
    return output.transpose(0, 1) if batch_first else output, *map(torch.empty_like, states)


@contextlib.contextmanager
def free_recurrent_length() -> Iterator[None]:
    """Give recurrent layers a rule for shapes. Torch unrolls them, which fixes the length."""
    with contextlib.ExitStack() as stack:
        for operator in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input):
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels))
            operator.py_kernels[_COMPOSITE] = recurrent_shapes
            operator._dispatch_cache.clear()
        yield
