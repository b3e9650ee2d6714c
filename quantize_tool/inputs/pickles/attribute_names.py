"""Refuse a saved module whose attribute names could become code.

FX writes the path of each weight into Python source, between quotes, and then runs that source.
"""

import re
from pathlib import Path

from torch import Tensor, nn

from quantize_tool.inputs.messages import trust_fix
from quantize_tool.support.errors import InputError

_BREAKS_OUT_OF_QUOTES = re.compile(r"""["'\\\r\n]""")


def check_attribute_names(saved: object, path: Path) -> None:
    pending: list[tuple[object, bool]] = [(saved, False)]
    seen: set[tuple[int, bool]] = set()
    while pending:
        value, in_module = pending.pop()
        if (id(value), in_module) in seen or isinstance(value, Tensor | type):
            continue
        seen.add((id(value), in_module))
        in_module = in_module or isinstance(value, nn.Module)
        if isinstance(value, list | tuple | set | frozenset):
            pending += [(item, in_module) for item in value]
            continue
        entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for key, item in entries.items():
            if item is None or isinstance(item, str | int | float):
                continue
            if in_module and _BREAKS_OUT_OF_QUOTES.search(str(key)):
                raise InputError(
                    f"{path} holds a module with an attribute named {ascii(key)[:80]}, which "
                    f"could run as code, so it was refused. {trust_fix()}"
                )
            pending.append((item, in_module))
