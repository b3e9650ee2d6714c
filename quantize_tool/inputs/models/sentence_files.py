"""Read the files that sentence-transformers saves. The classes that they name stay names."""

import json
import re
from pathlib import Path
from typing import Any

from quantize_tool.inputs.file_kinds import file_kind
from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.sentence_settings import (
    MODEL_FILE,
    TRANSFORMER_FILES,
    WITH_WEIGHTS,
    SentenceSettings,
    SentenceStep,
    kind_of,
)
from quantize_tool.inputs.tensor_files import read_tensor_file
from quantize_tool.support.errors import InputError


def read_settings(name: str, notify: Notify) -> SentenceSettings | None:
    """The settings of a folder or a repository on the hub. None if it has no modules.json."""
    read: list[Path] = []

    def first_of(folder: str, *names: str) -> Path | None:
        for each in names:
            if found := find_file(name, folder, each):
                read.append(found)
                return found
        return None

    def parsed(folder: str, *names: str) -> Any:
        file = first_of(folder, *names)
        return file and json.loads(file.read_bytes())

    def step(listed: dict[str, Any]) -> SentenceStep:
        kind, folder = kind_of(str(listed["type"])), listed["path"]
        if kind == "Transformer":
            place = {"subfolder": folder} if folder else {}
            return SentenceStep(kind, (parsed(folder, *TRANSFORMER_FILES) or {}) | place)
        config = parsed(folder, "config.json")
        if config is None and kind in ("Pooling", *WITH_WEIGHTS):
            raise _incomplete(name, folder, "config.json")
        if kind not in WITH_WEIGHTS:
            return SentenceStep(kind, config or {})
        if (file := first_of(folder, "model.safetensors", "pytorch_model.bin")) is None:
            raise _incomplete(name, folder, "weights")
        saved = read_tensor_file(file, file_kind(file), trust=False, notify=notify)
        return SentenceStep(kind, config, saved.value)

    if not (steps := tuple(map(step, parsed("", "modules.json") or ()))):
        return None
    return SentenceSettings(parsed("", MODEL_FILE) or {}, steps, tuple(read))


def find_file(name: str, folder: str, file: str) -> Path | None:
    if not re.fullmatch(r"[\w-]*", folder):
        raise InputError(
            f"modules.json of {name} points to {folder!a}, which is not one of its own "
            "subfolders. Save the model again."
        )
    found = import_library("transformers").utils.cached_file(
        name,
        file,
        subfolder=folder,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def _incomplete(name: str, folder: str, what: str) -> InputError:
    return InputError(
        f"{name} has no {what} in {folder}, which its modules.json lists. Copy the model's whole "
        "folder, with its subfolders."
    )
