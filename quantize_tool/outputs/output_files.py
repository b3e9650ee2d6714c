"""Where a run's files go: to names that are free, or that hold an unchanged file of ours."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import filelock

from quantize_tool.run.store import can_hold_state
from quantize_tool.runtime.reader import stored_files
from quantize_tool.support import seals
from quantize_tool.support.errors import InputError, QuantizeError
from quantize_tool.support.files import check_writable, is_among
from quantize_tool.support.options import Option
from quantize_tool.targets.registry import find_target, source_target
from quantize_tool.targets.target import Target

Role = Literal["header", "checkpoint", "recipe", "report", "rows"]
SUFFIXES: dict[Role, str] = {
    "header": ".h",
    "checkpoint": ".safetensors",
    "recipe": ".recipe.toml",
    "report": ".html",
    "rows": ".rows.html",
}
#: How Python holds the bytes of a file name that are no UTF-8.
_NOT_UTF8 = re.compile("[\ud800-\udfff]")
#: How files from before seals begin: ONNX's producer_name, and the first line of a C source.
_UNSEALED_START = re.compile(
    rb"\x08.\x12\x0dquantize-tool"
    rb"|/\* Written by quantize-tool\. Exporting again replaces this file\.",
    re.DOTALL,
)


@dataclass
class OutputFiles:
    #: The file to ship: ONNX, or a C source.
    main: Path
    target: Target = field(default_factory=find_target)
    #: What the run has read.
    inputs: list[Path] = field(default_factory=list)

    @classmethod
    def named(cls, main: Path, target: Target) -> "OutputFiles":
        """The files of a command that was given `main` as its output."""
        if target.is_source:
            return cls(main, target)
        if main.suffix.lower() != ".onnx":
            other = source_target(main)
            source = f" For source code, add {Option('target', other.name)}." if other else ""
            raise InputError(f"The output {main} must be a file name that ends in .onnx.{source}")
        if _NOT_UTF8.search(str(main.absolute())):
            raise InputError(
                f"onnxruntime could not open {main.absolute()}, as that path is not valid UTF-8. "
                f"Choose another with {Option('output')}."
            )
        return cls(main, target)

    @classmethod
    def beside(cls, folder: Path, stem: str, label: str, target: Target) -> "OutputFiles":
        """The default names, with a number in them where a file of the user's is in the way."""
        name = ".".join(filter(None, (_NOT_UTF8.sub("_", stem), label)))
        paths = (folder / f"{name}{number}{target.suffix}" for number in _numbers())
        return cls.named(next(filter(_can_replace_main, paths)), target)

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Fail if the main file cannot or must not be written, and remember the `inputs`."""
        self.inputs += inputs
        self.target.check_name(self.main)
        check_writable(self.main, self.inputs)
        if not _can_replace_main(self.main):
            raise InputError(
                f"{self.main} was not written by quantize-tool, or has changed since, so it is "
                "not replaced. Move that file away, or choose another name with "
                f"{Option('output')}."
            )

    def owner(self, role: Role) -> str:
        """What a side file's seal is made for, so that net.c never takes the report of net.onnx."""
        return role + self.main.suffix

    def place(self, role: Role) -> Path:
        """Where the side file of this role goes."""
        names = self._names(SUFFIXES[role])
        return next(path for path in names if not os.path.lexists(path) or self._owns(path, role))

    def why_elsewhere(self, role: Role, place: Path) -> str | None:
        """A note, if `place` is not the usual one."""
        if place == (usual := self.main.with_suffix(SUFFIXES[role])):
            return None
        kind = f"not an unchanged file that quantize-tool wrote for {self.main.name}"
        kind = "an input" if is_among(usual, self.inputs) else kind
        return f"{usual} is {kind}, so it was left as it is. The new file is {place}."

    def earlier(self, role: Role) -> list[Path]:
        """The unchanged side files of this role that earlier runs wrote, under any name."""
        suffix = SUFFIXES[role]
        numbered = self.main.parent.glob(f"{glob.escape(self.main.name)}.[0-9]*{suffix}")
        names = *itertools.islice(self._names(suffix), 2), *numbered
        return [path for path in names if self._owns(path, role)]

    def earlier_data(self) -> list[Path]:
        """The unchanged external data that the present main file refers to."""
        written = set(self.main.parent.glob(f"{glob.escape(self.main.name)}.*.data"))
        try:
            used = written and written & set(stored_files(self.main))
        except QuantizeError:
            return []
        return [file for file in used if seals.is_unchanged(file)]

    def companion_name(self) -> str:
        """The name of a C source's header, or the start of that of an ONNX file's external data."""
        if self.target.is_source:
            return self.place("header").name

        def is_free(name: str) -> bool:
            found = self.main.parent.glob(f"{glob.escape(name)}.{'?' * 8}.data")
            return all(map(seals.is_unchanged, found))

        return next(filter(is_free, (self.main.name + number for number in _numbers())))

    @cached_property
    def state(self) -> Path:
        """The folder of an unfinished run."""
        return next(filter(can_hold_state, self._names(".state")))

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.main, self.state, *map(self.place, SUFFIXES)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs off these files. The system frees the lock of a run that is killed."""
        names = (self.main.with_name(f".{self.main.stem}{number}.lock") for number in _numbers())
        path = next(name for name in names if not os.path.lexists(name) or _is_empty(name))
        lock = filelock.FileLock(path, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another run is writing {self.main}. Wait for it, or choose another name with "
                f"{Option('output')}."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses; there the library removes it on release.
                path.unlink()
            lock.release()

    def _names(self, suffix: str) -> Iterator[Path]:
        """model.html, model.onnx.html, model.onnx.2.html and so on."""
        yield self.main.with_suffix(suffix)
        yield from (self.main.with_name(self.main.name + number + suffix) for number in _numbers())

    def _owns(self, path: Path, role: Role) -> bool:
        if path == self.main or is_among(path, self.inputs):
            return False
        if role == "header":
            return _is_our_main(path)
        return seals.is_unchanged(path, self.owner(role))


def _numbers() -> Iterator[str]:
    return itertools.chain([""], (f".{number}" for number in itertools.count(2)))


def _is_empty(path: Path) -> bool:
    return not path.is_symlink() and path.is_file() and not path.stat().st_size


def _can_replace_main(path: Path) -> bool:
    return not os.path.lexists(path) or _is_empty(path) or _is_our_main(path)


def _is_our_main(path: Path) -> bool:
    if seals.is_unchanged(path):
        return True
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as stream:
                return bool(_UNSEALED_START.match(stream.read(100))) and not seals.has_seal(path)
    return False
