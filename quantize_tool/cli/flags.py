"""Options as the command's user writes them."""

import shlex

from quantize_tool.support.options import Option


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def as_flag(option: Option) -> str:
    flag = "-o" if option.name == "output" else flag_of(option.name)
    if option.value is None or option.value is True:
        return flag
    return f"{flag} {shlex.quote(str(option.value))}"
