"""Read a `torch.save` file: with the restricted unpickler, or in full when it is trusted."""

import pickle
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch._weights_only_unpickler import _get_allowed_globals

from quantize_tool.inputs.file_kinds import FETCH_AGAIN, FileKind, explaining_damage
from quantize_tool.inputs.messages import explained, trust_fix
from quantize_tool.inputs.pickles.attribute_names import check_attribute_names
from quantize_tool.inputs.pickles.classes import UserClasses, library_class
from quantize_tool.inputs.pickles.plain_data import PLAIN_DATA, UNNAMED_TYPES
from quantize_tool.inputs.pickles.scan import Scan, scan_checkpoint
from quantize_tool.inputs.trust import is_module_class
from quantize_tool.inputs.user_code import add_to_path
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option


def read_restricted(path: Path, kind: FileKind, user_classes: UserClasses) -> Any:
    with explaining_damage(path):
        scan = scan_checkpoint(path, kind)
    if scan.protocol > 2:
        raise InputError(
            f"{path} uses pickle protocol {scan.protocol}, which cannot be read safely. "
            f"{trust_fix()}"
        )
    allowed: list[Any] = [
        (value, name) for name, value in _allowed_names(path, scan, user_classes).items()
    ]
    with torch.serialization.safe_globals([*allowed, *UNNAMED_TYPES]):
        try:
            value = _load(path, weights_only=True)
        except InputError as error:
            if not isinstance(error.__cause__, pickle.UnpicklingError):
                raise
            raise InputError(
                f"{path} holds objects that cannot be read safely, so it was refused. {trust_fix()}"
            ) from error
    check_attribute_names(value, path)
    return value


def _allowed_names(path: Path, scan: Scan, user_classes: UserClasses) -> dict[str, Any]:
    allowed: dict[str, Any] = {}
    from_user: list[str] = []
    for name in scan.names:
        may_be_called = name in scan.callable_names
        if name in _get_allowed_globals():
            continue
        if name in PLAIN_DATA:
            allowed[name] = PLAIN_DATA[name]
        elif found := library_class(name, may_be_called=may_be_called):
            allowed[name] = found
        elif not may_be_called and user_classes.has(name):
            from_user.append(name)
        else:
            raise _refusal(path, name, may_be_called)
    # Last, so that a file refused above has not even caused an import.
    for name in from_user:
        allowed[name] = user_classes.find(name)
        if not is_module_class(allowed[name]):
            raise InputError(
                f"{path} holds a {name}, which is not an nn.Module, so it was refused. "
                f"{trust_fix()}"
            )
    return allowed


def _refusal(path: Path, name: str, may_be_called: bool) -> InputError:
    shown = ascii(name)[1:-1][:200]
    if may_be_called:
        return InputError(
            f"{path} could call {shown} when loaded, so it was refused and nothing in it ran. "
            f"{trust_fix()}"
        )
    if name.startswith("__main__."):
        return _missing_class(path, shown)
    return InputError(
        f"{path} holds a {shown}, which is not an nn.Module from a known library or the current "
        f"folder. If it is yours, add {_model_option(shown)}. {trust_fix()}"
    )


def _missing_class(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} needs the class {name}, which is not in the file itself. Name the script that "
        f"defines it: {_model_option(name)}."
    )


def _model_option(class_name: str) -> Option:
    return Option("model", f"FILE.py:{class_name.rpartition('.')[2]}")


def read_trusted(path: Path, user_classes: UserClasses) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            full_name = f"{module}.{name}"
            if module == "__main__":
                found = user_classes.from_script(name)
            elif user_classes.defines(full_name):
                found = user_classes.find(full_name)
            else:
                try:
                    return super().find_class(module, name)
                except (ImportError, AttributeError):
                    found = user_classes.from_definition(full_name)
            if found is None:
                raise _missing_class(path, full_name)
            return found

    add_to_path(Path.cwd())
    pickle_module = ModuleType("pickle")
    vars(pickle_module).update(Unpickler=Unpickler, load=pickle.load)
    return _load(path, weights_only=False, pickle_module=pickle_module)


def _load(path: Path, **options: Any) -> Any:
    # An open file, because given a path torch.load goes by its extension.
    with (
        explained(f"Cannot load {path}", f"It may be truncated or damaged. {FETCH_AGAIN}"),
        path.open("rb") as file,
        warnings.catch_warnings(action="ignore"),
    ):
        return torch.load(file, map_location="cpu", **options)
