"""The user's names and texts, made safe for C."""

import re
import unicodedata
from collections.abc import Sequence

_PRINTABLE = frozenset(range(ord(" "), ord("~") + 1)) - set(b'"\\?')


def _words(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return "_".join(re.findall("[A-Za-z0-9]+", letters))


def prefix_for(stem: str) -> str:
    """What the function and the macros of a file start with."""
    words = _words(stem)
    return words if words[:1].isalpha() else f"net_{words}".rstrip("_")


def parameters_for(role: str, names: Sequence[str]) -> list[str]:
    """`role` for one, and else `role_NAME`. Numbers replace names that macros would confuse."""
    if len(names) == 1:
        return [role]
    words = [re.sub(f"^{role}_?", "", _words(name).lower()) for name in names]
    if "" in words or len(set(words)) < len(words):
        words = [str(number) for number in range(len(names))]
    return [f"{role}_{word}" for word in words]


def comment_text(text: str) -> str:
    """Without anything that could end a comment, open one, or continue its line."""
    return re.sub(r"""[^A-Za-z0-9 _.,:;#'"()\[\]{}=+-]""", "_", text)


def string_literal(text: str) -> str:
    """In UTF-8. An octal escape has at most three digits, so it cannot swallow what follows."""
    encoded = text.encode("utf-8", "replace")
    return '"' + "".join(chr(b) if b in _PRINTABLE else f"\\{b:03o}" for b in encoded) + '"'
