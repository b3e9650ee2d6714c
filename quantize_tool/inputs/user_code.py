"""Import the user's own Python: `FILE.py:NAME` or `module:NAME`."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from quantize_tool.inputs.messages import Notify, elide, explained
from quantize_tool.support.errors import InputError

_IMPORT_FIX = 'Fix that, and keep script code under `if __name__ == "__main__":`.'


@dataclass(frozen=True)
class UserObject:
    value: Any
    module: ModuleType

    @property
    def files(self) -> tuple[Path, ...]:
        file = getattr(self.module, "__file__", None)
        return (Path(file),) if file else ()


def names_python_file(spec: str) -> bool:
    return spec.lower().endswith(".py") or spec.rpartition(":")[0].lower().endswith(".py")


def import_object(spec: str, notify: Notify) -> UserObject:
    location, _, name = spec.rpartition(":")
    if not location or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"'{spec}' names no object. Write FILE.py:NAME or module:NAME.")
    if location.lower().endswith(".py"):
        module = import_file(Path(location).expanduser(), notify)
    else:
        notify(f"Importing {location}.")
        add_to_path(Path.cwd())
        with explained(f"Cannot import {location}", _IMPORT_FIX), _as_library():
            module = importlib.import_module(location)
    try:
        return UserObject(reduce(getattr, name.split("."), module), module)
    except AttributeError:
        defined = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        offered = elide(defined, 8) or "no class or function"
        raise InputError(f"{location} has no '{name}'. It defines: {offered}.") from None


def import_file(path: Path, notify: Notify) -> ModuleType:
    """Import a file under its usual name, so that its own imports and pickles find it."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    notify(f"Importing {path}.")
    file = path.absolute()
    root = import_root(file)
    for folder in (Path.cwd(), root):
        add_to_path(folder)
    parts = file.relative_to(root).with_suffix("").parts
    name = ".".join(parts[:-1] if parts[-1] == "__init__" else parts)
    with explained(f"Importing {path} failed", _IMPORT_FIX), _as_library():
        if _leads_to(name, file):
            return importlib.import_module(name)
        return _import_under_private_name(file)


def import_root(file: Path) -> Path:
    """The folder that holds the file's outermost package, or the file itself."""
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def add_to_path(folder: Path) -> None:
    # It stays, as `forward` may import lazily. It goes last so that a user's file called
    # `onnx.py`, say, cannot replace a library that the tool imports later.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _leads_to(name: str, file: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return bool(spec and spec.origin and Path(spec.origin).resolve() == file.resolve())


def _import_under_private_name(file: Path) -> ModuleType:
    """For a file whose usual name is taken, such as `code.py` or a second `model.py`."""
    name = f"user_file_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def _as_library() -> Iterator[None]:
    """Hide our flags from a script's argument parser, and leave no __pycache__ beside it."""
    saved = sys.argv, sys.dont_write_bytecode
    sys.argv, sys.dont_write_bytecode = sys.argv[:1], True
    try:
        yield
    finally:
        sys.argv, sys.dont_write_bytecode = saved
