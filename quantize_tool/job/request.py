"""Everything that one call of `quantize` was asked for."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from quantize_tool.inputs import Split
from quantize_tool.job.choices import Choices
from quantize_tool.job.sources import Sources
from quantize_tool.schemes.presets import AUTO, CODED, FLOAT, find_scheme
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.support.errors import InputError
from quantize_tool.support.max_size import MaxSize
from quantize_tool.support.options import Option
from quantize_tool.targets.registry import find_target
from quantize_tool.targets.target import Target
from quantize_tool.tasks.guessing import task_type
from quantize_tool.training.settings import Settings


@dataclass(frozen=True)
class Request:
    """Options that cannot go together are refused here, before anything is loaded."""

    sources: Sources
    choices: Choices
    settings: Settings
    device: torch.device
    plain_rounding: bool = False
    max_drop: float | None = None
    max_size: MaxSize | None = None
    resume: bool = False
    output: Path | None = None
    target: Target = field(default_factory=find_target)
    save_pretrained: Path | None = None
    packing: str | None = None

    def __post_init__(self) -> None:
        packed = self.target.with_packing(self.packing)
        # In a search, a kept layer stays at its width: calibration would change its entropy.
        if not (self.searches and self.packing == CODED):
            object.__setattr__(self, "target", packed)
        if self.sources.task is not None:
            task_type(self.sources.task)
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise InputError(f"{Option('max_drop')} must be 0 or more points, not {self.max_drop}.")
        is_tuned = self.settings.epochs or self.max_drop is not None or self.settings.loss
        if self.plain_rounding and is_tuned:
            raise InputError(
                f"{Option('plain_rounding', True)} does no tuning. Leave out {Option('epochs')}, "
                f"{Option('max_drop')} and {Option('loss')}."
            )
        if self.plain_rounding and self.choices.activations == AUTO:
            raise InputError(
                f"{Option('activations', AUTO)} measures the model, and "
                f"{Option('plain_rounding', True)} never runs it. Use {Option('epochs', 0)} for a "
                "quick fit."
            )
        if self.max_size is None:
            return
        if self.max_drop is not None:
            raise InputError(
                f"{Option('max_size')} and {Option('max_drop')} each choose the widths. Give one "
                "of them."
            )
        if self.plain_rounding:
            raise InputError(
                f"{Option('max_size')} measures the model to choose widths, and "
                f"{Option('plain_rounding', True)} never runs it. Use {Option('epochs', 0)} for a "
                "quick fit."
            )
        if not self.target.packs_weights:
            raise InputError(
                f"A {self.target.name} file stores every weight as a float, so "
                f"{Option('max_size')} cannot apply to it. Convert with {Option('max_size')} and "
                f"{Option('packing', 'fixed')}, then export the checkpoint with "
                f"{Option('target', self.target.name)}."
            )

    @property
    def given(self) -> frozenset[str]:
        """Which of the options that advice may change were given."""
        options = {
            "data": self.sources.data.get(Split.TRAINING),
            "scheme": self.choices.scheme,
            "recipe": self.choices.recipe,
            "max_drop": self.max_drop,
            "max_size": self.max_size,
            "plain_rounding": self.plain_rounding or None,
        }
        return frozenset(name for name, value in options.items() if value is not None)

    @property
    def searches(self) -> bool:
        return self.max_size is not None or self.max_drop is not None

    @property
    def is_open_search(self) -> bool:
        """Whether a search chooses the widths, with no scheme of the user's to start from."""
        return self.searches and not self.given & {"scheme", "recipe"}

    @property
    def search_packing(self) -> str:
        return self.packing or self.target.packings[0]

    @property
    def starting_choices(self) -> Choices:
        """The choices, with the scheme from which a search starts if the user gave none."""
        choices = self.choices
        if choices.activations == AUTO:
            choices = replace(choices, activations=FLOAT)
        if not self.is_open_search:
            return choices
        only_widens = self.max_size is None and self.search_packing != CODED
        return replace(choices, scheme="binary" if only_widens else "twn")

    def chooses_activations(self, recipe: Recipe, generates: bool) -> bool:
        """If asked to, and by default in a search for a file that int8 kernels can run.

        Roundings flip between runtimes, and a model that generates then writes another text.
        """
        is_open = recipe.activations is None and find_scheme(recipe.scheme).activations == FLOAT
        is_default = self.searches and self.target.suits_int8_kernels and is_open
        return self.choices.activations == AUTO or (is_default and not generates)
