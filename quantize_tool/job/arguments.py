"""Read `quantize`'s arguments, each given as a Python value or as the text of its flag."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from quantize_tool import inputs
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

Number = TypeVar("Number", int, float)
Numbers = str | float | Sequence[float]
Shape = str | Sequence[int]


def path_or_value(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def numbers(name: str, given: Numbers | None, kind: Callable[[Any], Number]) -> list[Number] | None:
    if given is None:
        return None
    parts = re.split("[,x]", given) if isinstance(given, str) else given
    try:
        return [kind(part) for part in ([parts] if isinstance(parts, int | float) else parts)]
    except (ValueError, TypeError):
        raise InputError(
            f"Cannot read {Option(name, given)}. Give numbers with commas between."
        ) from None


def seconds(limit: str | float | None) -> float:
    if limit is None or (not isinstance(limit, str) and limit > 0):
        return limit or math.inf
    match = re.fullmatch(r"(?:([\d.]+)h)?(?:([\d.]+)m(?:in)?)?(?:([\d.]+)s)?", str(limit))
    try:
        parts = [float(part or 0) for part in match.groups()] if match else [0.0] * 3
    except ValueError:
        parts = [0.0] * 3
    if not any(parts):
        raise InputError(
            f"Cannot read {Option('time_limit', limit)}. Give a unit, as in 90s, 10m or 1h30m."
        )
    return parts[0] * 3600 + parts[1] * 60 + parts[2]


def shapes(given: Shape | Sequence[Shape] | None) -> list[str]:
    """One shape, or one for each input."""
    if not given:
        return []
    several: Any = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    return [shape if isinstance(shape, str) else ",".join(map(str, shape)) for shape in several]


def model_arguments(given: str | Sequence[str] | Mapping[str, Any] | None) -> list[str]:
    if isinstance(given, Mapping):
        given = [f"{key}={value!r}" for key, value in given.items()]
    flags = [given] if isinstance(given, str) else list(given or ())
    inputs.parse_model_arguments(flags)
    return flags


def columns(given: str | int | Sequence[str | int] | None) -> str | None:
    if given is None:
        return None
    return str(given) if isinstance(given, str | int) else ",".join(map(str, given))
