"""The failures that the tool explains itself. Each message names the cause and the fix."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from quantize_tool.support.options import Option
from quantize_tool.support.plain_text import escaped

_OUT_OF_MEMORY = re.compile(
    r"out of memory|bad_alloc|bad allocation|not enough memory|(can.?t|cannot|failed to) allocate",
    re.IGNORECASE,
)


class QuantizeError(Exception):
    """A run or a check failed. The command exits with status 1."""

    def __str__(self) -> str:
        # A message quotes names from the user's files, and ends up in a terminal.
        return escaped(super().__str__())


class InputError(QuantizeError, ValueError):
    """A model, file or option cannot be used as given. The command exits with status 2."""


class ValidationError(QuantizeError):
    """An ONNX file does not compute what the quantized model computes."""


class BudgetMissed(QuantizeError):
    """A search ended with no model within the allowed drop, so there is nothing to resume."""


def first_line(error: BaseException) -> str:
    """Quote another library's error without its page of advice."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed, in Python, torch, onnxruntime or the system, at any depth."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return True
        # Neither torch's CPU allocator nor onnxruntime has a class of error for it.
        if not isinstance(error, QuantizeError) and _OUT_OF_MEMORY.search(str(error)):
            return True
        error = error.__cause__
    return False


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Report a failed allocation as that, whatever the step that met it took it for."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, QuantizeError) and "fit in memory" in str(error)
        if is_explained or not is_out_of_memory(error):
            raise
        cause: BaseException = error
        while cause.__cause__ is not None and is_out_of_memory(cause.__cause__):
            cause = cause.__cause__
        place = "on the GPU" if re.search("CUDA|MPS", str(cause)) else "on this machine"
        raise QuantizeError(
            f"Out of memory: the run does not fit in memory {place} ({first_line(cause)[:200]}). "
            f"Lower {Option('batch_size')} or the size of the inputs, stream the data from a "
            "Dataset, or free some memory."
        ) from error
