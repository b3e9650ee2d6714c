"""Validate a generated C source by compiling it and running it beside the PyTorch model."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantize_tool.capture.signature import Feed
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.support.errors import ValidationError
from quantize_tool.support.files import scratch_folder
from quantize_tool.targets.c.interface import CInterface, Port, header_of
from quantize_tool.targets.c.writing import CSource
from quantize_tool.validation.checks import TOLERANCE, SourceValidation, compare
from quantize_tool.validation.comparison import Exposed
from quantize_tool.validation.samples import Probe, single_rows

_HARNESS = Path(__file__).with_name("harness.c")
_ROWS = 3
_TYPES = {"float": "float32", "int64_t": "int64"}


def find_compiler() -> list[str] | None:
    """The command in CC, or else a usual one, if it builds a program that runs on this machine."""
    usual = (name for name in ("cc", "gcc", "clang") if shutil.which(name))
    command = shlex.split(os.environ.get("CC") or next(usual, ""), posix=os.name == "posix")
    if not command:
        return None
    with scratch_folder() as folder:
        source, program = folder / "empty.c", folder / "empty.exe"
        source.write_text("#include <math.h>\nint main(void) { return 0; }\n")
        try:
            subprocess.run([*command, source, "-o", program], check=True, capture_output=True)
            subprocess.run([program], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            return None
    return command


class CompiledSource:
    """A source built into a program in `folder`. `command` is a compiler with its flags."""

    def __init__(self, path: Path, interface: CInterface, command: Sequence[str], folder: Path):
        self._interface, self._program = interface, folder / "harness.exe"
        sides = {"input": interface.inputs, "output": interface.outputs}
        pointers = [f"{side}s[{n}]" for side, ports in sides.items() for n in range(len(ports))]
        macros = [f"-DCALL={interface.function}({','.join(pointers)})"]
        macros += [
            f"-D{side.upper()}_SIZES={','.join(str(_bytes(port)) for port in ports)}"
            for side, ports in sides.items()
        ]
        macros += ["-DQT_OBSERVE=observe"] * bool(interface.observations)
        files = "-include", header_of(path).absolute(), path.absolute(), _HARNESS
        _run([*command, *macros, *files, "-o", self._program, "-lm"], b"", "does not compile")

    def run(self, feeds: Sequence[Mapping[str, Tensor]]) -> list[dict[str, Tensor]]:
        """For each sample, the outputs and then the inputs of the quantizers, by name."""
        ports, observations = self._interface.outputs, self._interface.observations
        given = b"".join(
            feed[port.name].numpy().astype(_TYPES[port.element]).tobytes()
            for feed in feeds
            for port in self._interface.inputs
        )
        written = _run([self._program], given, "fails")
        sizes = [seen.bytes for seen in observations] + [_bytes(port) for port in ports]
        if len(written) != len(feeds) * sum(sizes):
            raise ValidationError("The C source does not have the model's quantizers.")
        results = []
        for row in np.frombuffer(written, np.uint8).reshape(len(feeds), -1):
            parts = [part.copy() for part in np.split(row, np.cumsum(sizes)[:-1])]
            arrays = {
                port.name: part.view(_TYPES[port.element]).reshape(port.shape)
                for port, part in zip(ports, parts[len(observations) :], strict=True)
            }
            for seen, part in zip(observations, parts, strict=False):
                dtype = np.dtype(np.uint8 if seen.is_levels else np.float32)
                start, strides = (
                    seen.offset * dtype.itemsize,
                    np.multiply(seen.strides, dtype.itemsize),
                )
                view = np.ndarray(seen.shape, dtype, part, start, tuple(strides))
                arrays[_exposed_name(seen.call)] = view.copy()
            results.append({name: torch.from_numpy(array) for name, array in arrays.items()})
        return results


def _bytes(port: Port) -> int:
    return port.size * np.dtype(_TYPES[port.element]).itemsize


def _exposed_name(call: str) -> str:
    return f"{call}#input"


def _run(command: Sequence[str | Path], given: bytes, failure: str) -> bytes:
    done = subprocess.run(command, input=given, capture_output=True, check=False)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        cause = next(
            (line for line in lines if "error" in line.lower()), f"status {done.returncode}"
        )
        raise ValidationError(f"The C source {failure}: {cause.strip()}")
    return done.stdout


def validate_source(
    path: Path, code: CSource, model: QuantizedModel, feed: Feed
) -> SourceValidation:
    """The model must be on the CPU, in float32 and in eval mode."""
    interface, compiler, largest = code.interface, find_compiler(), 0.0
    notes = [
        f"The C source takes {spec.name} only as {list(port.shape)}, although the PyTorch model "
        "takes other sizes too."
        for spec, port in zip(model.quantization.interface.inputs, interface.inputs, strict=True)
        if set(spec.dynamic) - {model.quantization.interface.batch_axes.get(spec.name)}
    ]
    if compiler is None:
        notes.append(
            "The C source was not compiled or run, as no C compiler here builds programs for this "
            "machine. Install gcc or clang, or name one in CC, and validate the source."
        )
    else:
        exposed = {seen.call: _exposed_name(seen.call) for seen in interface.observations}
        with scratch_folder() as folder:
            program = CompiledSource(path, interface, [*compiler, "-std=c99", "-O1"], folder)
            largest = max(
                compare(
                    lambda x: program.run([x])[0],
                    "the C source",
                    Probe(model, row),
                    Exposed(exposed),
                )
                for row in single_rows(model, feed, _ROWS)
            )
    return SourceValidation(
        batch_sizes=(1,) if compiler else (),
        largest_difference=largest,
        tolerance=TOLERANCE,
        kernels_checked=False,
        input_shapes={port.name: list(port.shape) for port in interface.inputs},
        notes=tuple(notes),
        flash_bytes=code.flash_bytes,
        ram_bytes=code.ram_bytes,
        compiler=shlex.join(compiler) if compiler else None,
    )
