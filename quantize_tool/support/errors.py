"""The failures that the tool explains itself. Each message names the cause and the fix."""


class QuantizeError(Exception):
    """A run or a check failed. The command exits with status 1."""


class InputError(QuantizeError, ValueError):
    """A model, file or option cannot be used as given. The command exits with status 2."""


class ValidationError(QuantizeError):
    """An ONNX file does not compute what the quantized model computes."""


def first_line(error: BaseException) -> str:
    """Quote another library's error without its page of advice."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__
