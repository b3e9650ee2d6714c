"""Decide which classes a checkpoint may name, and find them."""

import importlib
from enum import Enum
from functools import reduce
from pathlib import Path
from types import ModuleType

from quantize_tool.inputs.messages import Notify, explained
from quantize_tool.inputs.trust import file_defining_class, is_importable_name, is_module_class
from quantize_tool.inputs.user_code import import_file, import_root

#: Their constructors only allocate tensors, so a model may also keep such a class as a value,
#: as torchvision's ResNet keeps its norm layer.
_LAYER_LIBRARIES = ("torch.nn.modules", "torchvision.ops", "timm.layers")
#: transformers' models are absent: their config can name code to download.
_LIBRARIES = (
    *_LAYER_LIBRARIES,
    *("torch.nn", "torchvision.models", "timm.models"),
    *("transformers.activations", "transformers.pytorch_utils"),
    *("quantize_tool.nn", "quantize_tool.schemes"),
)
#: Not modules, but parts of them.
_HELPER_CLASSES = (
    "torch.nn.modules.module._WrappedHook",
    "torch.nn.utils.weight_norm.WeightNorm",
    "torch.nn.utils.spectral_norm.SpectralNorm",
    "torch.nn.utils.spectral_norm.SpectralNormLoadStateDictPreHook",
    "torch.nn.utils.spectral_norm.SpectralNormStateDictHook",
    "timm.models._features.FeatureInfo",
)


def library_class(full_name: str, *, may_be_called: bool) -> type | None:
    module_name, _, name = full_name.rpartition(".")
    libraries = _LAYER_LIBRARIES if may_be_called else _LIBRARIES
    if not _is_within(module_name, libraries):
        return None
    library = module_name.partition(".")[0]
    with explained(f"The file needs {module_name}", f"Run `pip install -U {library}`."):
        found = getattr(importlib.import_module(module_name), name, None)
    # A library's module also holds whatever it has imported from elsewhere.
    if not isinstance(found, type) or not _is_within(found.__module__, libraries):
        return None
    allowed = is_module_class(found) or issubclass(found, Enum) or full_name in _HELPER_CLASSES
    return found if allowed else None


class UserClasses:
    """Classes from `model`, from the files beside it, and from the current folder."""

    def __init__(self, definition: ModuleType | None, notify: Notify) -> None:
        self._definition, self._notify = definition, notify
        self.imported: dict[Path, ModuleType] = {}

    def has(self, full_name: str) -> bool:
        """Whether the user has the class. It imports nothing, so a refusal runs no code."""
        return bool(self.from_definition(full_name)) or self.defines(full_name)

    def defines(self, full_name: str) -> bool:
        return self._defining_file(full_name) is not None

    def find(self, full_name: str) -> object:
        file = self._defining_file(full_name)
        if file is None:
            return self.from_definition(full_name)
        name = full_name.rpartition(".")[2]
        if self._definition and Path(self._definition.__file__ or "").resolve() == file.resolve():
            return getattr(self._definition, name, None)
        if file not in self.imported:
            self.imported[file] = import_file(file, self._notify)
        return getattr(self.imported[file], name, None)

    def from_definition(self, full_name: str) -> object:
        """The class of this bare name, for one saved from `__main__` or a file since renamed."""
        found = getattr(self._definition, full_name.rpartition(".")[2], None)
        return found if is_module_class(found) else None

    def from_script(self, name: str) -> object:
        """Anything that `model`'s file defines, for a trusted file saved from `__main__`."""
        return reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), self._definition
        )

    def _defining_file(self, full_name: str) -> Path | None:
        return file_defining_class(full_name, self._roots(full_name.partition(".")[0]))

    def _roots(self, package: str) -> list[Path]:
        if not self._definition or not self._definition.__file__:
            return [Path()]
        file = Path(self._definition.__file__)
        root = import_root(file)
        # An installed package vouches for itself, not for all that is installed beside it.
        if root.name.endswith("-packages") and file.relative_to(root).parts[0] != package:
            return [Path()]
        return [root, Path()]


def _is_within(module_name: str, packages: tuple[str, ...]) -> bool:
    return is_importable_name(module_name.split(".")) and any(
        f"{module_name}.".startswith(f"{package}.") for package in packages
    )
