"""List what a pickle names, and how it uses each name, without running any of it."""

import io
import pickletools
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import torch

from quantize_tool.inputs.file_kinds import FileKind

#: Magic number, format version, system details, the object, and its storage keys.
_LEGACY_PICKLES = 5
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_PYTHON_2_NAMES = {"builtins.long": "builtins.int", "builtins.unicode": "builtins.str"}


@dataclass
class Scan:
    #: Every class and function, as `module.name`, in order of appearance.
    names: dict[str, None] = field(default_factory=dict)
    #: Those put to any use other than making a blank instance. Passing or storing one counts,
    #: because torch's own rebuild functions call what they are handed.
    callable_names: set[str] = field(default_factory=set)
    #: torch's restricted unpickler reads protocol 2 only.
    protocol: int = 2


def scan_checkpoint(path: Path, kind: FileKind) -> Scan:
    scan = Scan()
    with path.open("rb") as file:
        if kind is FileKind.TORCH:
            # torch's zip reader, so that these are the very bytes that torch.load will read.
            record = torch._C.PyTorchFileReader(file).get_record("data.pkl")
            _follow(io.BytesIO(record), scan)
        else:
            for _ in range(_LEGACY_PICKLES):
                _follow(file, scan)
    return scan


def _follow(stream: IO[bytes], scan: Scan) -> None:
    """Step through one pickle with a stack that holds names, and None for any other value."""
    stack: list[str | None] = []
    outer_stacks: list[list[str | None]] = []
    memo: dict[object, str | None] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.proto > 2:
            scan.protocol = max(scan.protocol, opcode.proto)
        if opcode.name == "GLOBAL":
            module, _, name = str(argument).partition(" ")
            full_name = f"{_PYTHON_2_MODULES.get(module, module)}.{name}"
            full_name = _PYTHON_2_NAMES.get(full_name, full_name)
            scan.names[full_name] = None
            stack.append(full_name)
        elif opcode.name == "MARK":
            outer_stacks.append(stack)
            stack = []
        elif opcode.name in ("PUT", "BINPUT", "LONG_BINPUT"):
            memo[argument] = stack[-1]
        elif opcode.name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(memo.get(argument))
        else:
            operands, used = opcode.stack_before, []
            if pickletools.markobject in operands:
                used, stack = stack, outer_stacks.pop()
                operands = operands[: operands.index(pickletools.markobject)]
            used += [stack.pop() for _ in operands]
            if opcode.name == "NEWOBJ":
                used.pop()  # The class: `__new__` runs, and `__init__` does not.
            scan.callable_names.update(name for name in used if name)
            stack += [None] * len(opcode.stack_after)
