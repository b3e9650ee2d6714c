"""Helpers for the notices and errors of this package."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from quantize_tool.support.errors import InputError, first_line, is_out_of_memory
from quantize_tool.support.options import Option

#: Receives one sentence for each thing that a reader converts, skips or imports.
Notify = Callable[[str], None]


def elide(names: Iterable[object], shown: int = 3) -> str:
    """List the first few names and count the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - shown} more" if len(texts) > shown else ""
    return ", ".join(texts[:shown]) + rest


@contextmanager
def explained(failure: str, fix: str) -> Iterator[None]:
    """Report whatever a library's reader or the user's own code raises as bad input."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):  # The input may be perfectly good.
            raise
        raise InputError(f"{failure} ({first_line(error)}). {fix}") from error


def trust_fix() -> str:
    return f"If you trust its source, add {Option('trust', True)}."
