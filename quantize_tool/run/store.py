"""The saved state of a run, from which it can resume."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from quantize_tool.formats.archives import read_json_header, write_tensors
from quantize_tool.run import distributed
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import explaining_full_disk, remove_abandoned
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option

STATE_VERSION = 1
_IDENTITY = "settings"
#: An empty file that tells a state folder from one of the user's with the same name.
_MARK = ".quantize-tool"
Entry = tuple[dict[str, Tensor], dict[str, Any]]


def can_hold_state(folder: Path) -> bool:
    """Whether this name is free, or that of a state folder."""
    if folder.is_symlink() or not folder.is_dir():
        return not os.path.lexists(folder)
    return (folder / _MARK).exists() or not any(folder.iterdir())


class Store:
    """Named entries of tensors and JSON facts in one folder. Without a folder it keeps nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def open(self, identity: dict[str, Any], resume: bool, listener: Listener) -> None:
        """Begin a run, or go on with a saved one. `identity` is what must not differ,
        by the keyword of an option or by a phrase.
        """
        identity = json.loads(json.dumps(identity))
        has_work = distributed.from_first(len(self._entries()) > 1)
        if resume and has_work and (saved := self.load(_IDENTITY)):
            for key, value in identity.items():
                if saved[1].get(key) != value:
                    name = Option(key) if key.isidentifier() else key
                    raise InputError(
                        f"Cannot resume: {name} was "
                        f"{saved[1].get(key)}, and is now {value}. Use the same command, or leave "
                        f"out {Option('resume', True)} to start again."
                    )
            listener.note(f"Resuming from {self.folder}.")
            return
        if resume:
            listener.note("There is no saved state to resume, so the run starts afresh.")
        if has_work and self.folder is not None and distributed.rank() == 0:
            names = (self.folder.with_name(f"{self.folder.name}.{n}") for n in itertools.count(1))
            aside = self.folder.rename(next(name for name in names if not os.path.lexists(name)))
            listener.note(
                f"Starting afresh without {Option('resume', True)}; the unfinished run is now "
                f"{aside}."
            )
        self.save(_IDENTITY, {}, identity)

    def _entries(self) -> list[Path]:
        return sorted(self.folder.glob("*.state")) if self.folder else []

    def create(self) -> None:
        assert self.folder is not None
        with explaining_full_disk(self.folder.parent):
            self.folder.mkdir(exist_ok=True)
            (self.folder / _MARK).touch()

    def save(self, name: str, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        if self.folder is not None and distributed.rank() == 0:
            self.create()
            header = {"state_version": STATE_VERSION, "facts": facts}
            write_tensors(self.folder / f"{name}.state", tensors, header)

    def load(self, name: str) -> Entry | None:
        if self.folder is None:
            return None
        path, entry = self.folder / f"{name}.state", None
        if distributed.rank() == 0 and path.exists():
            fix = f"Leave out {Option('resume', True)} to start again."
            facts = read_json_header(path, "state", STATE_VERSION, fix)["facts"]
            # Copies, as Windows refuses to replace or delete a file that is still mapped.
            mapped = safetensors.torch.load_file(path)
            entry = {name: tensor.clone() for name, tensor in mapped.items()}, facts
        shared: Entry | None = distributed.from_first(entry)
        return shared

    def remove(self, keep_work: bool = False) -> None:
        """Delete what a run put in the folder, and the folder if nothing else is there."""
        if self.folder is None or distributed.rank() or (keep_work and len(self._entries()) > 1):
            return
        for entry in self._entries():
            entry.unlink()
        remove_abandoned(self.folder)
        if list(self.folder.glob("*")) == [self.folder / _MARK]:
            (self.folder / _MARK).unlink()
            self.folder.rmdir()


def with_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}
