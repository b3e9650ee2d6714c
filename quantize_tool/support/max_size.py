"""A limit on a file's size, as the user writes it: 3MB, or 16x smaller than the float model."""

import re
from dataclasses import dataclass

from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True)
class MaxSize:
    text: str
    #: Bytes, or with `is_ratio` how many times smaller than the float file.
    amount: float
    is_ratio: bool

    @classmethod
    def parse(cls, text: str) -> "MaxSize":
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z\u00d7]+)\s*", str(text).lower())
        number, unit = (float(match[1]), match[2]) if match else (0, "")
        is_ratio = unit in ("x", "\u00d7")
        if not number or not (is_ratio or unit in _UNITS):
            raise InputError(
                f"Cannot read {Option('max_size', text)}. Give a size such as 3MB, 2.5MiB or "
                "800kB, or how many times smaller than the float model, such as 16x."
            )
        return cls(text, number * _UNITS.get(unit, 1), is_ratio)

    def bytes_allowed(self, float_bytes: int) -> int:
        return int(float_bytes / self.amount if self.is_ratio else round(self.amount, 3))
