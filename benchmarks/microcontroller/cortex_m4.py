"""Build a net.c of one input and one output for a Cortex-M4, and run it in QEMU.

Needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_HERE = Path(__file__).parent
_KNOWN_INSTRUCTIONS = 2_000_000
_COMPILER = [
    *("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
    *("-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", "-pedantic"),
]
#: With -icount, the board's clock advances by the instruction, so SysTick counts instructions.
_EMULATOR = [
    *("qemu-system-arm", "-machine", "mps2-an386", "-icount", "shift=0", "-semihosting"),
    *("-display", "none", "-serial", "none", "-monitor", "none", "-nic", "none"),
]


@dataclass(frozen=True)
class Run:
    """Sizes are in bytes."""

    outputs: np.ndarray
    #: The mean for a sample.
    instructions: float
    #: Of the whole firmware, with start-up code, libm, the input, the output and the stack.
    flash: int
    ram: int
    stack: int
    #: Of net.c alone.
    code: int
    constants: int
    variables: int


def _sections(file: Path) -> dict[str, int]:
    listing = subprocess.check_output(["arm-none-eabi-size", "-A", file], text=True)
    rows = (line.split() for line in listing.splitlines() if line.startswith("."))
    return dict.fromkeys((".rodata", ".data", ".bss"), 0) | {row[0]: int(row[1]) for row in rows}


def run(folder: Path, samples: np.ndarray) -> Run:
    """`folder` holds net.c and net.h, and gets the firmware and its files."""
    link = ["-nostartfiles", "--specs=nano.specs", "-Wl,--gc-sections", "-T", _HERE / "firmware.ld"]
    sources = [f"-DKNOWN_INSTRUCTIONS={_KNOWN_INSTRUCTIONS}", "-I.", _HERE / "firmware.c", "net.o"]
    samples.astype("<f4").tofile(folder / "inputs.bin")
    for command in (
        [*_COMPILER, "-c", "net.c"],
        [*_COMPILER, *link, *sources, "-lm", "-o", "firmware.elf"],
        [*_EMULATOR, "-kernel", "firmware.elf"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    known, *ticks, stack = np.fromfile(folder / "counts.bin", "<u4").tolist()
    whole, net = _sections(folder / "firmware.elf"), _sections(folder / "net.o")
    return Run(
        outputs=np.fromfile(folder / "outputs.bin", "<f4").reshape(len(samples), -1),
        instructions=float(np.mean(ticks)) * _KNOWN_INSTRUCTIONS / known,
        flash=sum(whole.get(name, 0) for name in (".text", ".rodata", ".ARM.exidx", ".data")),
        ram=whole[".data"] + whole[".bss"] + stack,
        stack=stack,
        code=net[".text"],
        constants=net[".rodata"],
        variables=net[".data"] + net[".bss"],
    )
