"""Make text that comes from a user's files fit to show, and to pass on."""

import os
import re

#: Control characters, line separators, and the marks that reverse the direction of a line.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_PATH_START = re.compile(r"(?<![\w./\\~-])(?:/|[A-Za-z]:[\\/]|\\\\)")
_SEPARATOR = re.compile(r"(?<=[^/\\])[/\\]+(?=[^\s/\\])")


def escaped(text: str) -> str:
    """The text with each character that would steer a terminal written out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def without_folders(text: str) -> str:
    """The text with each absolute path cut to its last part.

    Folders' names may hold spaces, so the disk is asked where a path's folders end.
    """
    position = 0
    while start := _PATH_START.search(text, position):
        end = start.start()
        for separator in _SEPARATOR.finditer(text, start.end()):
            if not os.path.isdir(text[start.start() : separator.start()]):  # noqa: PTH112
                break
            end = separator.end()
        text, position = text[: start.start()] + text[end:], start.start() + 1
    return text
