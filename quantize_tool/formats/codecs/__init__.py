"""Every way to store a weight's codes. A width is one row of `CODECS`."""

from quantize_tool.formats.codecs.codec import Codec, Codes, Width
from quantize_tool.formats.codecs.coded import Coded
from quantize_tool.formats.codecs.digits import Digits, TwoPlanes, WholeBytes

_TERNARY = Digits("ternary", range(-1, 2), version=1, base=3, digits_per_byte=5)

#: By the name that a file gives each, its encoding.
CODECS: dict[str, Codec] = {
    codec.name: codec
    for codec in (
        Digits("binary", range(-1, 2, 2), version=1, base=2, digits_per_byte=8),
        _TERNARY,
        TwoPlanes("ternary2", range(-4, 5), version=2, plane=_TERNARY),
        Digits("int4", range(-7, 8), version=2, base=16, digits_per_byte=2),
        WholeBytes("int8", range(-127, 128), version=1),
        Coded("coded", range(-127, 128), version=3),
    )
}


def widths() -> list[Width]:
    """The codecs among which a size or a budget chooses, from narrow to wide."""
    return sorted((c for c in CODECS.values() if isinstance(c, Width)), key=lambda c: c.bits)


def narrowest_width(codes: Codes) -> Width:
    """The narrowest that has all of these codes; the widest if none has."""
    top = max(int(codes.max(initial=0)), -int(codes.min(initial=0)))
    able = (w for w in widths() if top <= w.top and (0 in w.levels or codes.all()))
    return next(able, widths()[-1])
