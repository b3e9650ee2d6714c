"""Messages name an option by its flag. For a caller of the library, the flag becomes a keyword."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from quantize_tool.support.errors import QuantizeError

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

_SWITCHES = ("trust", "resume", "plain_rounding", "quantize_all")
#: A word after a flag is its value if it has a digit, a capital or a sign, or is one of these.
_VALUE = (
    r"(?:none|cpu|bgr|multilabel|regression|[\w-]*[\dA-Z/=:*]\S*?|[\w-]+,\w\S*?|\w+\.\w\S*?)"
    r"(?=[.,;:)]*(?:\s|$))"
)
_FLAG = re.compile(rf"(?<![^\s(])(?:--([a-z]+(?:-[a-z]+)*)|-o)(?![\w-]|\.\w)(?: ({_VALUE}))?")


def as_keywords(message: str) -> str:
    """`--trust` becomes trust=True, and `--device cpu` becomes device='cpu'."""

    def keyword(match: re.Match[str]) -> str:
        name, value = (match[1] or "output").replace("-", "_"), match[2]
        if name in _SWITCHES:
            return f"{name}=True {value or ''}".strip()
        if value is None:
            return f"`{name}`"
        return f"{name}={value}" if value.replace(".", "", 1).isdecimal() else f"{name}={value!r}"

    return _FLAG.sub(keyword, message)


@contextmanager
def respelled(spell: Callable[[str], str]) -> Iterator[None]:
    try:
        yield
    except QuantizeError as error:
        error.args = (spell(str(error)),)
        raise


def in_keywords(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """For a public function: its errors name keywords."""
    return respelled(as_keywords)(function)
