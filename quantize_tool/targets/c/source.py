"""Print a program as a C source file."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantize_tool.targets.c import library
from quantize_tool.targets.c.arena import Arena
from quantize_tool.targets.c.calls import Argument, CCall, Structs
from quantize_tool.targets.c.header import BANNER, signature
from quantize_tool.targets.c.interface import CInterface
from quantize_tool.targets.c.names import comment_text
from quantize_tool.targets.c.program import OBSERVE
from quantize_tool.targets.c.tensors import Tensor

_WIDTH = 100
_OBSERVER = f"""\
/* Define {OBSERVE} as the name of a function to see the input of each quantizer. */
#ifdef {OBSERVE}
void {OBSERVE}(const void *data, size_t bytes);
#else
#define {OBSERVE}(data, bytes) (void)(data)
#endif"""


def print_source(
    calls: Sequence[CCall], arena: Arena, interface: CInterface, header_name: str
) -> tuple[str, int]:
    """The text, and the bytes that its constants take on a 32-bit processor."""
    printer = _Printer(arena)
    body = [line for call in calls for line in printer.statement(call)]
    if "qt_met_nan" in library.definitions_for(printer.names):
        floats = [port for port in interface.outputs if port.element == "float"]
        printer.names.update(["qt_pass_nan_on"] if floats else [])
        passes = (f"qt_pass_nan_on({port.parameter}, {port.size});" for port in floats)
        body = ["qt_met_nan = 0;", *body, *passes]
    ports = [*interface.inputs, *interface.outputs]
    body[:0] = [f"(void){p.parameter};" for p in ports if p.parameter not in printer.names]
    parts = [
        f'{BANNER}\n\n#include "{header_name}"',
        "\n".join(library.standard_includes()),
        *([_OBSERVER] if interface.observations else []),
        *library.definitions_for(printer.names).values(),
        *printer.definitions,
        *([f"static float arena[{arena.words}];"] if arena.words else []),
        "\n  ".join([f"{signature(interface)} {{", *body]) + "\n}\n",
    ]
    return "\n\n".join(parts), printer.constant_bytes


def _float(value: float) -> str:
    if math.isfinite(value):
        return f"{np.float32(value)!s}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def _filled(items: Iterable[str]) -> str:
    """The items with commas, on as few indented lines as hold them."""
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) + 2 > _WIDTH:
            lines.append("")
        lines[-1] += f" {item}," if lines[-1] else f"  {item},"
    return "\n".join(lines)


def _members(argument: Argument) -> int:
    if isinstance(argument, Mapping):
        return sum(map(_members, argument.values()))
    return sum(map(_members, argument)) if isinstance(argument, tuple) else 1


class _Printer:
    """Prints calls, and defines each distinct constant once."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._constants: dict[tuple[str, str], str] = {}
        self._counts: Counter[str] = Counter()
        self.definitions: list[str] = []
        self.constant_bytes = 0
        #: The operators, types and parameters that were used.
        self.names: set[str] = set()

    def statement(self, call: CCall) -> list[str]:
        arguments = ", ".join(map(self._expression, call.arguments))
        comment = [f"/* {comment_text(call.comment)} */"] if call.comment else []
        return [*comment, f"{self._expression(call.function)}({arguments});"]

    def _expression(self, argument: Argument) -> str:
        if argument is None:
            return "NULL"
        if isinstance(argument, str):
            self.names.add(argument)
            return argument
        if isinstance(argument, Tensor):
            return self._pointer(argument)
        if isinstance(argument, np.ndarray):
            return self._array(argument)
        if isinstance(argument, Structs):
            return self._structs(argument)
        if isinstance(argument, Mapping | tuple):
            return f"{{{', '.join(self._initializers(argument))}}}"
        return _float(argument) if isinstance(argument, float) else str(int(argument))

    def _initializers(self, members: Mapping[str, Argument] | tuple[Argument, ...]) -> list[str]:
        if isinstance(members, tuple):
            return list(map(self._expression, members))
        return [f".{n} = {self._expression(v)}" for n, v in members.items() if v is not None]

    def _pointer(self, tensor: Tensor) -> str:
        buffer, offset = tensor.buffer, tensor.offset - tensor.buffer.start
        if buffer.values is not None:
            base = self._array(buffer.values)
        elif buffer.parameter:
            base = self._expression(buffer.parameter)
        elif buffer.element != "uint8_t":
            words = offset * buffer.element_bytes // 4
            base, offset = "arena", words + self._arena.offsets[buffer]
        else:
            base, offset = "(uint8_t *)arena", offset + 4 * self._arena.offsets[buffer]
        return f"{base} + {offset}" if offset else base

    def _array(self, array: NDArray[Any]) -> str:
        numbers = array.ravel().tolist()
        if array.dtype == np.uint8:
            return self._define("uint8_t", "packed", _filled(map(str, numbers)), array.size)
        if array.dtype == np.int64:
            literals = ("INT64_MIN" if n == -(2**63) else str(n) for n in numbers)
            return self._define("int64_t", "wholes", _filled(literals), 8 * array.size)
        return self._define("float", "floats", _filled(map(_float, numbers)), 4 * array.size)

    def _structs(self, structs: Structs) -> str:
        first, kind = structs.entries[0], self._expression(structs.type)
        if isinstance(first, Mapping) and len(structs.entries) == 1:
            body = "  {\n" + "".join(f"    {text},\n" for text in self._initializers(first)) + "  }"
        else:
            body = _filled(map(self._expression, structs.entries))
        size = 4 * sum(map(_members, structs.entries))
        return self._define(kind, kind.removeprefix("qt_"), body, size)

    def _define(self, kind: str, stem: str, body: str, size: int) -> str:
        if (kind, body) not in self._constants:
            name = self._constants[kind, body] = f"{stem}{self._counts[stem]}"
            self._counts[stem] += 1
            self.definitions.append(f"static const {kind} {name}[] = {{\n{body}\n}};")
            self.constant_bytes += -(-size // 4) * 4
        return self._constants[kind, body]
