"""The options that say which layer gets which precision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantize_tool.formats.archives import StrPath
from quantize_tool.schemes.presets import Scheme
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.support.errors import InputError


def combine_choices(
    recipe: Recipe | None,
    scheme: str | Scheme | None,
    activations: str | None,
    keep: Sequence[str],
    quantize_all: bool,
) -> Recipe:
    """One recipe from a recipe and the separate options, which win over its top-level keys."""
    recipe = recipe or Recipe()
    if not isinstance(recipe, Recipe):
        raise InputError("`recipe` takes a Recipe. Read a file with Recipe.load(path).")
    return replace(
        recipe,
        scheme=scheme.register().name if isinstance(scheme, Scheme) else scheme or recipe.scheme,
        activations=activations or recipe.activations,
        quantize_all=quantize_all or recipe.quantize_all,
    ).keeping([keep] if isinstance(keep, str) else keep)


@dataclass(frozen=True)
class Choices:
    """The options that say which layer gets which precision."""

    scheme: str | Scheme | None = None
    activations: str | None = None
    keep: tuple[str, ...] = ()
    quantize_all: bool = False
    recipe: Recipe | StrPath | None = None

    @property
    def recipe_file(self) -> Path | None:
        return None if isinstance(self.recipe, Recipe | None) else Path(self.recipe)

    def combined(self) -> Recipe:
        recipe = self.recipe if isinstance(self.recipe, Recipe | None) else Recipe.load(self.recipe)
        return combine_choices(recipe, self.scheme, self.activations, self.keep, self.quantize_all)
