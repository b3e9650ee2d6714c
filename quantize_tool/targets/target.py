"""What the rest of the package knows of a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from quantize_tool.capture.signature import Feed
from quantize_tool.capture.site import Site
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.kept_ranges import Ranges
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan
from quantize_tool.lowering.translation import Translator
from quantize_tool.schemes.presets import CODED, INT8
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.support.errors import InputError, QuantizeError
from quantize_tool.support.options import Option
from quantize_tool.targets.adjusting import some_names
from quantize_tool.targets.packing import FIXED, PACKINGS, repacked
from quantize_tool.validation.checks import Validation

#: Changes the plan that a recipe gave, and tells the user why through its last argument.
PlanRule = Callable[[Mapping[str, Site], Plan, Recipe, Callable[[str], None]], Plan]


@dataclass(frozen=True)
class Draft:
    """A file to write, in a private folder."""

    path: Path
    #: The most bytes that it may take.
    allowance: int | None = None
    #: The name of a source's header, or the start of that of an ONNX file's external data.
    companion: str | None = None
    translator: Translator = field(default_factory=Translator)
    #: They stand in for the ranges that the model keeps.
    ranges: Ranges = field(default_factory=dict)

    def check_size(self, what: str, size: int) -> None:
        if self.allowance is not None and size > self.allowance:
            raise QuantizeError(
                f"{what} would take {size:,} bytes, where {Option('max_size')} allows "
                f"{self.allowance:,}. Ask for a little less."
            )


@dataclass(frozen=True)
class Target(ABC):
    """A kind of file. Its methods take a model on the CPU, in float32 and in eval mode."""

    #: That of its folder.
    name: str
    suffix: str = ".onnx"
    plan_rules: tuple[PlanRule, ...] = ()
    #: Whether the user gets a source and its header in place of an ONNX file.
    is_source: bool = False
    #: Whether onnxruntime is meant to run the file, so that its speed there says something.
    is_for_a_runtime: bool = True
    #: Whether narrower weights make the file smaller.
    packs_weights: bool = True
    #: That of the models which are fitted for it.
    arithmetic: Arithmetic = Arithmetic.BYTES
    #: Whether it is written from the measured ranges of the convolutions' outputs.
    needs_ranges: bool = False
    #: Whether the file is slow without the kernel library.
    needs_kernels: bool = False
    #: Whether any runtime's own int8 kernels run it, once its activations are quantized.
    suits_int8_kernels: bool = False
    #: The activations with which it runs faster than with floats.
    fast_activations: tuple[str, ...] = (INT8,)
    #: Whether a checkpoint's export has the target in its name, and so spares the main file.
    labels_exports: bool = True
    #: The ways in which it can store weights. A fit to a size takes the first.
    packings: tuple[str, ...] = (FIXED,)
    #: The one for every layer. None stores each as its scheme says, as far as the target can.
    packing: str | None = None

    def with_packing(self, packing: str | None) -> Self:
        """The target that stores every layer in this way. Raises InputError if it cannot."""
        if packing is not None and packing not in self.packings:
            problem = (
                f"The {self.name} target cannot write" if packing in PACKINGS else "There is no"
            )
            choices = " or ".join(str(Option("packing", each)) for each in self.packings)
            raise InputError(f"{problem} {Option('packing', packing)}. Use {choices}.")
        return replace(self, packing=packing)

    def in_packing(self, model: QuantizedModel) -> tuple[QuantizedModel, list[str]]:
        """A view of the model whose layers have the encodings to write, and any note on that."""
        if self.packing:
            return repacked(model, self.packing)[0], []
        view, names = (model, []) if CODED in self.packings else repacked(model, FIXED)
        if not names:
            return view, []
        return view, [
            f"The {self.name} target cannot hold entropy-coded weights, so the same weights of "
            f"{some_names(names)} are stored at a fixed width, which takes more bytes."
        ]

    def check_name(self, path: Path) -> None:  # noqa: B027
        """Raise InputError if the file cannot have this name."""

    @abstractmethod
    def export(self, model: QuantizedModel, feed: Feed, draft: Draft) -> Validation:
        """Write the file and validate it."""

    @abstractmethod
    def validate(self, model: QuantizedModel, feed: Feed, path: Path) -> Validation:
        """Check a file that is there already."""

    @abstractmethod
    def size(self, path: Path, validation: Validation) -> int:
        """The bytes of an exported file that count against a size limit."""

    @abstractmethod
    def trial_size(self, model: QuantizedModel, feed: Feed, draft: Draft, validates: bool) -> int:
        """The most that `size` will be once this model is fitted."""

    @abstractmethod
    def write_to_measure(self, model: QuantizedModel, feed: Feed, draft: Draft) -> None:
        """Write an ONNX file that computes the same for any batch. It is not validated."""
