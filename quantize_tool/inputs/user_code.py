"""Import the user's own Python: `FILE.py:NAME` or `module:NAME`."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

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
    file = path.parent.resolve() / path.name if ".." in path.parts else path.absolute()
    root = _package_root(file)
    for folder in (Path.cwd(), import_root(file), root):
        add_to_path(folder)
    parts = file.relative_to(root).with_suffix("").parts
    name = ".".join(parts[:-1] if parts[-1] == "__init__" else parts)
    with explained(f"Importing {path} failed", _IMPORT_FIX), _as_library():
        if _leads_to(name, file):
            return importlib.import_module(name)
        return _import_under_private_name(file, root)


def import_root(file: Path) -> Path:
    """The folder that holds the file's outermost package, or the file itself."""
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def _package_root(file: Path) -> Path:
    """As `import_root`, but past any folder without __init__.py that imports use as a package."""
    root, files = import_root(file), [file]
    for each in files:
        for node in _imports_in(each):
            top = (node.module or "").partition(".")[0]
            if node.level and node.level < len(each.parents):
                package = each.parents[node.level - 1]
                target = package.joinpath(*(node.module or "").split("."))
                stems = [target, *(target / alias.name for alias in node.names)]
                found = (f for stem in stems for f in (Path(f"{stem}.py"), stem / "__init__.py"))
                files += [f for f in found if f.is_file() and f not in files]
            elif top == file.parent.name and not (file.parent / f"{top}.py").exists():
                package = file.parent
            else:
                continue
            root = min(root, import_root(package), package.parent, key=lambda at: len(at.parts))
    return root


def _imports_in(file: Path) -> list[ast.ImportFrom]:
    with suppress(OSError, SyntaxError, ValueError):  # Importing it will say what is wrong.
        return [n for n in ast.walk(ast.parse(file.read_bytes())) if isinstance(n, ast.ImportFrom)]
    return []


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


def _import_under_private_name(file: Path, root: Path) -> ModuleType:
    """Import a file whose name is taken or cannot be spelled: `code.py`, `net-1.0/model.py`."""
    name, location = "", root
    for part in file.relative_to(root).parts:
        parent, location = name, location / part
        own = part.removesuffix(".py")
        if not (parent and own.isidentifier()):
            own = f"user_file_{hashlib.sha256(bytes(location)).hexdigest()[:12]}"
        name = f"{parent}.{own}".lstrip(".")
        if part == "__init__.py":
            return sys.modules[parent]
        if name not in sys.modules:
            _load(name, location)
    return sys.modules[name]


def _load(name: str, location: Path) -> None:
    """Run a file, or a folder's __init__.py if it has one, as the module `name`."""
    module = sys.modules[name] = ModuleType(name)
    module.__package__ = name if location.is_dir() else name.rpartition(".")[0]
    if location.is_dir():
        module.__path__, location = [str(location)], location / "__init__.py"
    if location.is_file():
        module.__file__ = str(location)
        try:
            exec(compile(location.read_bytes(), location, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise


def _as_library() -> AbstractContextManager[Any]:
    """Hide our flags from a script's argument parser, and leave no __pycache__ beside it."""
    return mock.patch.multiple(sys, argv=sys.argv[:1], dont_write_bytecode=True)
