"""The choices for each layer, in code or as a TOML file."""

import io
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tomli_w

from quantize_tool.schemes.presets import (
    FLOAT,
    INT8,
    check_activations,
    check_scheme,
    width_schemes,
)
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import replacing

RECIPE_VERSION = 1
_TYPES = {"version": int, "scheme": str, "activations": str, "quantize_all": bool, "layers": dict}
_LAYER_TYPES = {"weights": str, "activations": str}


@dataclass(frozen=True)
class Recipe:
    """A scheme, and exceptions to it.

    Args:
        scheme: For every layer that `layers` does not name.
        activations: In place of the scheme's default.
        quantize_all: Apply the scheme to the first and last layers too.
        layers: Maps a layer's name, a glob or a parent module's name to a table with `weights`
            (a scheme, "int8" or "float"), `activations` or both. Later entries win.

    Example:
        >>> recipe = qt.Recipe("binary", layers={"4": {"weights": "int4"}})
        >>> [layer.scheme for layer in qt.summary(qt.convert(model, (x,), recipe=recipe)).layers]
        ['int8', 'binary', 'int4']
    """

    scheme: str = "ttq"
    activations: str | None = None
    quantize_all: bool = False
    layers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_scheme(self.scheme)
        if self.activations is not None:
            check_activations(self.activations)
        for pattern, choice in self.layers.items():
            _check_table(choice, _LAYER_TYPES, f"layers.'{pattern}'")
            if choice.get("weights", FLOAT) != FLOAT:
                check_scheme(choice["weights"])
            check_activations(choice.get("activations", FLOAT))

    def keeping(self, flags: Iterable[str]) -> "Recipe":
        """The recipe with `GLOB` layers at 8 bits, and `GLOB=WIDTH` layers at that width."""
        layers, schemes = dict(self.layers), width_schemes()
        for flag in flags:
            pattern, equals, width = flag.partition("=")
            width = width if equals else INT8
            if width not in (*schemes, FLOAT):
                raise InputError(
                    f"Cannot keep '{flag}'. Write {pattern} or {pattern}=float, or give one of "
                    f"the widths {', '.join(schemes)}."
                )
            layers.pop(pattern, None)
            layers[pattern] = {"weights": schemes.get(width, FLOAT)}
            if width in (INT8, FLOAT):
                layers[pattern] = {"weights": width, "activations": FLOAT}
        return replace(self, layers=layers)

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as draft:
            draft.write_text(self.as_toml(), encoding="utf-8")

    def as_toml(self) -> str:
        table: dict[str, Any] = {"version": RECIPE_VERSION, "scheme": self.scheme}
        if self.activations is not None:
            table["activations"] = self.activations
        table["quantize_all"] = self.quantize_all
        table["layers"] = {pattern: dict(choice) for pattern, choice in self.layers.items()}
        return tomli_w.dumps(table)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        try:
            content = Path(path).read_bytes()
            # Windows editors write a byte-order mark, and PowerShell writes UTF-16.
            encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            table = tomllib.loads(io.TextIOWrapper(io.BytesIO(content), encoding).read())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
            raise InputError(f"{path} is not TOML in UTF-8: {error}. Correct it.") from error
        if not table:
            raise InputError(f"{path} is empty. Write a line such as scheme = 'ttq' in it.")
        version = table.get("version")
        if isinstance(version, int) and version > RECIPE_VERSION:
            raise InputError(f"{path} is a version {version} recipe. Upgrade quantize-tool.")
        _check_table(table, _TYPES, str(path))
        table.pop("version", None)
        try:
            return cls(**table)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def _check_table(table: Any, types: Mapping[str, type], where: str) -> None:
    if not isinstance(table, Mapping):
        raise InputError(f"{where} must be a table with the keys {', '.join(types)}.")
    for key, value in table.items():
        if key not in types:
            hint = " Put quotes round a name that has dots." if isinstance(value, dict) else ""
            raise InputError(f"Unknown key '{key}' in {where}. Use {', '.join(types)}.{hint}")
        if not isinstance(value, types[key]):
            raise InputError(
                f"'{key}' in {where} must be of type {types[key].__name__}, not {value!r}."
            )
