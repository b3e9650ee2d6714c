"""The operators' C files, and the part of them that one program needs."""

import re
from functools import cache
from pathlib import Path

#: It includes the other files.
MAIN_FILE = Path(__file__).with_name("operators") / "operators.c"
_NAME = re.compile(r"\bqt_\w+")
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
#: A type's name ends its definition, and any other comes before its parameters.
_DEFINED = re.compile(
    r"^\} (qt_\w+);|^(?:static|typedef) [^(\n]*?(?:\(\*)?(qt_\w+)(?:\)?\(|;)", re.M
)


@cache
def _definitions() -> dict[str, str]:
    """The text of each definition with its comment, by name and in order."""
    found = {}
    for name in re.findall(r'#include "(.+)"', MAIN_FILE.read_text("utf-8")):
        for text in re.split(r"\n\n(?=\S)", MAIN_FILE.with_name(name).read_text("utf-8").strip()):
            if defined := _DEFINED.search(text):
                found[defined[1] or defined[2]] = text
    return found


def standard_includes() -> list[str]:
    return re.findall(r"#include <.+>", MAIN_FILE.read_text("utf-8"))


def definitions_for(names: set[str]) -> dict[str, str]:
    """Those of the names, and of all that they use. An unused one would draw a warning."""
    needed, found = set(names), {}
    for name, text in reversed(_definitions().items()):
        if name in needed:
            needed.update(_NAME.findall(_COMMENT.sub("", text)))
            found[name] = text
    return dict(reversed(found.items()))
