"""A shape as the command line gives it."""

from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option


def parse_sizes(text: str) -> tuple[int, ...]:
    parts = text.strip("()[] ").replace("x", ",").split(",")
    if not all(part.strip().isdecimal() and int(part) for part in parts):
        raise InputError(
            f"Cannot read {Option('input_shape', text)}. Give positive sizes, as in 1,3,224,224."
        )
    return tuple(map(int, parts))
