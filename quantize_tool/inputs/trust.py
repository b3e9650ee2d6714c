"""The rule for code that a file names, as opposed to code that the user names.

Without trust, a file is imported only if its source text defines that very name, and the name is
used only if it then is what the text said. docs/inputs.md states the rule for users.
"""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import fx, jit, nn

from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.source import ModelSource, names_library_model
from quantize_tool.inputs.source_text import defines_model, defines_subclass, module_file
from quantize_tool.inputs.user_code import import_file
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

#: Words in the options by which a library's loader reads, writes or downloads something else.
_LOCATION_WORDS = {"path", "dir", "folder", "subfolder", "file", "url", "cfg", "config", "map"}


def is_module_class(value: object) -> bool:
    """Whether it is a module class, other than graph and script modules, whose state is code."""
    return (
        isinstance(value, type)
        and issubclass(value, nn.Module)
        and not issubclass(value, fx.GraphModule | jit.ScriptModule)
    )


def is_importable_name(parts: Iterable[str]) -> bool:
    return all(part.isidentifier() and not part.startswith("__") for part in parts)


def file_defining_class(full_name: str, roots: Iterable[Path]) -> Path | None:
    """The file that a pickle's class may be imported from."""
    *parts, name = full_name.split(".")
    if not parts or not is_importable_name(parts):
        return None
    files = (module_file(parts, [root]) for root in roots)
    return next((file for file in files if file and defines_subclass(file, name)), None)


def vetted_source(
    stored: ModelSource, given: ModelSource, *, trust: bool, notify: Notify
) -> ModelSource:
    """A checkpoint's record of its model, with what the user gave laid over it."""
    source = replace(
        stored,
        definition=given.definition or stored.definition,
        arguments=stored.arguments | given.arguments,
    )
    if trust:
        return source
    if source.definition is None or names_library_model(source.definition):
        for key in stored.arguments.keys() - given.arguments.keys():
            if _steers_loader(key, stored.arguments[key]):
                raise InputError(
                    f"{given.path} passes the option {key!a} to a library's loader, which could "
                    "read, write or download other files. Give it yourself with "
                    f"{Option('model_arg')}, or add {Option('trust', True)} if you know where the "
                    "file is from."
                )
    elif given.definition is None:
        return replace(source, definition=_vetted(source.definition, given.path, notify))
    return source


def _steers_loader(key: str, value: Any) -> bool:
    words = set(key.lower().split("_"))
    if "remote" in words or (words & _LOCATION_WORDS and isinstance(value, str | Mapping)):
        return True
    if isinstance(value, Mapping):
        return any(_steers_loader(*item) for item in value.items())
    if isinstance(value, list):
        return any(_steers_loader(key, item) for item in value)
    # transformers downloads an attention kernel that is given as `owner/repository`.
    return isinstance(value, str) and "/" in value


def _vetted(definition: str, checkpoint: str, notify: Notify) -> str:
    """The definition as FILE.py:NAME, so that no other module of that name can stand in."""

    def refusal(cause: str) -> InputError:
        shown = ascii(definition)[1:-1][:300]
        return InputError(f"{checkpoint} was built from {shown}, {cause}. {_fix()}")

    place, _, name = definition.rpartition(":")
    file = _nearby_file(place)
    if file is None:
        raise refusal("which is not a file under the current folder")
    is_class = defines_subclass(file, name)
    if not (is_class or defines_model(file, name)):
        raise refusal("but that file does not itself define a model of that name; nothing was run")
    module = import_file(file, notify)
    found = vars(module).get(name)
    is_own = getattr(found, "__module__", None) == module.__name__
    is_builder = inspect.isfunction(found) and is_own and not is_class
    if not (is_builder or is_module_class(found) or isinstance(found, nn.Module)):
        raise refusal("which is no nn.Module, so it was not called")
    return f"{file}:{name}"


def _nearby_file(place: str) -> Path | None:
    if place.lower().endswith(".py"):
        file: Path | None = Path(place)
    else:
        parts = place.split(".")
        file = module_file(parts, [Path()]) if is_importable_name(parts) else None
    if file is None or not file.is_file():
        return None
    file = file.resolve()
    is_installed = any(part.endswith("-packages") for part in file.parts)
    return file if file.is_relative_to(Path.cwd().resolve()) and not is_installed else None


def _fix() -> str:
    return (
        f"Name the architecture with {Option('model')}, or add {Option('trust', True)} if you "
        "know where the file is from."
    )
