"""Find targets. Each folder of this package is one, and its target.py holds it as `TARGET`."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from quantize_tool import targets
from quantize_tool.capture.signature import Feed
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.runtime import reader
from quantize_tool.support.errors import InputError
from quantize_tool.targets.onnx_target import OnnxTarget
from quantize_tool.targets.target import Target
from quantize_tool.validation.checks import Validation

DEFAULT_TARGET = "portable"


def target_names() -> list[str]:
    """The default first."""
    folders = (found.name for found in pkgutil.iter_modules(targets.__path__) if found.ispkg)
    return sorted(folders, key=lambda name: (name != DEFAULT_TARGET, name))


def find_target(name: str = DEFAULT_TARGET) -> Target:
    if name not in (names := target_names()):
        raise InputError(f"Unknown target '{name}'. Choose from {', '.join(names)}.")
    target: Target = importlib.import_module(f"{targets.__name__}.{name}.target").TARGET
    return target


def source_target(path: Path) -> Target | None:
    """The target whose sources have the suffix of `path`, if there is one."""
    every = map(find_target, target_names())
    return next((each for each in every if each.is_source and each.suffix == path.suffix), None)


def validator_of(path: Path) -> Callable[[QuantizedModel, Feed], Validation]:
    """What checks an exported file against a model. An ONNX file is read here, and only here."""
    if source := source_target(path):
        return partial(source.validate, path=path)
    reader.check_name(path)
    name = reader.read_metadata(file := reader.load_onnx(path)).get("target")
    if name is None:
        raise InputError(f"{path} was not written by quantize-tool. Give a file that it exported.")
    if name not in target_names() or not isinstance(target := find_target(name), OnnxTarget):
        raise InputError(f"{path} is for the unknown target '{name}'. Upgrade quantize-tool.")
    return partial(target.validate, path=path, file=file)
