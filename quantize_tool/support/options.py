"""An option in a message. Whoever listens to the run decides how it is spelled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    """A keyword of `quantize`, with a value to give it or none.

    It is spelled when it is formatted, so format it where the message is made, not at import.

    Example:
        >>> f"Use {Option('device', 'cpu')}, or leave out {Option('max_size')}."
        "Use device='cpu', or leave out `max_size`."
    """

    name: str
    value: object = None

    def __str__(self) -> str:
        return _spelling.get()(self)


def as_keyword(option: Option) -> str:
    return f"`{option.name}`" if option.value is None else f"{option.name}={option.value!r}"


_spelling: ContextVar[Callable[[Option], str]] = ContextVar("spelling", default=as_keyword)


@contextmanager
def spelled_by(spell: Callable[[Option], str]) -> Iterator[None]:
    """Spell the options in all messages that the block makes in this way."""
    token = _spelling.set(spell)
    try:
        yield
    finally:
        _spelling.reset(token)
