"""The explanation for an autograd.Function in the style of early PyTorch."""

NEW_STYLE = (
    "PyTorch no longer runs a Function as an instance. Mark forward and backward with "
    "@staticmethod, give each `ctx` in place of `self`, pass the constructor's arguments to "
    "forward, and call it as MyFunction.apply(x)."
)


def is_old_style_call(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and "Legacy autograd function" in str(error)
