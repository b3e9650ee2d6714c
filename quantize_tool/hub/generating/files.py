"""The ONNX files of a model that generates."""

import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool import inputs
from quantize_tool.graph.conversion import on_cpu
from quantize_tool.graph.entry_point import EntryPoint
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.hub.generating.client_form import to_client_form
from quantize_tool.hub.generating.entries import STATES
from quantize_tool.hub.generating.entry_points import entry_points
from quantize_tool.hub.generating.rehearsal import Rehearsal
from quantize_tool.lowering.translation import Translator
from quantize_tool.outputs.drafts import Drafts
from quantize_tool.runtime.reader import load_onnx, stored_files, stored_size
from quantize_tool.runtime.session import release_freed_memory
from quantize_tool.runtime.steps import ENCODER_FILE, MODEL_FILE, PAST, Steps, open_steps
from quantize_tool.schemes.presets import is_coarse
from quantize_tool.support.errors import InputError, ValidationError, first_line
from quantize_tool.support.files import scratch_folder
from quantize_tool.targets import writing
from quantize_tool.targets.target import Draft, Target
from quantize_tool.validation.checks import TOLERANCE, Validation

#: Rounded activations flip between any two ways of adding up, and later layers amplify that.
#: SmolLM2 then differs by 0.25, and a step that is wrong by about 1.
_TOLERANCE_WITH_FLIPS = 0.6
#: onnxruntime then rounds the inputs of packed products by itself, in finer blocks.
_TOLERANCE_WITHOUT_OUR_NODES = 0.4


@dataclass(frozen=True)
class GeneratingFiles:
    """A decoder with a cache, and any encoder. They are captured before the fit."""

    #: By the file's name in the folder.
    entry_points: Mapping[str, EntryPoint]
    rehearsal: Rehearsal
    translator: Translator = field(default_factory=Translator)

    @classmethod
    def of(cls, loaded: inputs.LoadedModel) -> Self:
        try:
            rehearsal = Rehearsal.of(loaded.module, loaded.feature_extractor)
            return cls(entry_points(loaded.module, rehearsal), rehearsal)
        except InputError as error:
            kind = type(loaded.module).__name__
            raise InputError(f"{kind} cannot be exported with a cache. {error}") from error

    def float_bytes(self) -> int:
        """What the files' weights take as floats."""
        entries = self.entry_points.values()
        return 4 * sum(shape.numel() for entry in entries for shape in entry.borrowed.values())

    @property
    def copies(self) -> Mapping[str, int]:
        """How many of the files hold each layer."""
        return Counter(
            name for entry in self.entry_points.values() for name in entry.captured.sites
        )

    def write(
        self, model: QuantizedModel, target: Target, folder: Path, companion: str | None = None
    ) -> Validation:
        """Write and validate the files. The model is on the CPU and in eval mode."""
        validations = []
        for name, entry in self.entry_points.items():
            draft = replace(self._draft(folder / name), companion=companion)
            validations.append(target.export(entry.given_to(model), entry.example, draft))
            _finish(draft.path)
        for kernels in dict.fromkeys((False, validations[-1].kernels_checked)):
            self._check_steps(model, target, folder, kernels)
        notes = (note for validation in validations for note in validation.notes)
        return replace(validations[-1], notes=tuple(dict.fromkeys(notes)))

    @property
    def is_one_file(self) -> bool:
        """Then that is the run's own file too, since one without a cache would serve nobody."""
        return MODEL_FILE in self.entry_points

    def write_drafts(
        self, model: QuantizedModel, drafts: Drafts, allowance: int | None
    ) -> Validation:
        """Write the files to the drafts' scratch folder, within the bytes allowed for them all."""
        with on_cpu(model) as model:
            validation = self.write(model, drafts.outputs.target, drafts.scratch, drafts.companion)
        Draft(drafts.scratch, allowance).check_size("The ONNX files", self.size(drafts.scratch))
        if self.is_one_file:
            graph, *data = stored_files(drafts.scratch / MODEL_FILE)
            shutil.copyfile(graph, drafts.main)
            for file in data:
                shutil.copyfile(file, drafts.main.with_name(file.name))
        return validation

    def size(self, folder: Path) -> int:
        return sum(stored_size(folder / name) for name in self.entry_points)

    @classmethod
    def entry_of(cls, path: Path, loaded: inputs.LoadedModel) -> EntryPoint | None:
        """The entry point that a file with a cache was written from. None for any other file."""
        names = [value.name for value in load_onnx(path).graph.input]
        if not any(name.startswith(PAST) for name in names):
            return None
        if STATES in names:
            raise InputError(
                f"{path} is only a part of the model, and was checked when it was written. Give "
                "the file beside the checkpoint."
            )
        return cls.of(loaded).entry_points[MODEL_FILE]

    def trial_size(self, model: QuantizedModel, target: Target, validates: bool) -> int:
        """The most bytes that the files will take together, once this model is fitted."""
        total = 0
        with scratch_folder() as folder, on_cpu(model) as model:
            for name, entry in self.entry_points.items():
                draft = self._draft(folder / name)
                total += target.trial_size(entry.given_to(model), entry.example, draft, validates)
                total += _finish(draft.path)
        release_freed_memory()
        return total

    def _draft(self, path: Path) -> Draft:
        path.parent.mkdir(exist_ok=True)
        return Draft(path, translator=self.translator)

    def _check_steps(
        self, model: QuantizedModel, target: Target, folder: Path, kernels: bool
    ) -> None:
        """Check the finished files against themselves, as a client runs them."""
        how = "with our kernels" if kernels else "in onnxruntime"
        try:
            steps = open_steps(folder, kernels=kernels)
            gaps = self.rehearsal.for_one_step().gaps(
                steps, lambda *given: _in_one_step(steps, *given)
            )
        except Exception as error:  # onnxruntime's errors share no base class
            raise ValidationError(f"The cached steps fail {how}: {first_line(error)}") from error
        quantization = model.quantization
        if any(is_coarse(config.activations) for config in quantization.plan.values()):
            gap, allowed = float(gaps.max()), np.inf  # One flip can change every score.
        elif quantization.quantized_inputs:
            gap, allowed = float(np.median(gaps, 1).max()), _TOLERANCE_WITH_FLIPS
        elif not target.needs_kernels:
            gap, allowed = float(np.median(gaps, 1).max()), _TOLERANCE_WITHOUT_OUR_NODES
        else:
            gap, allowed = float(gaps.max()), TOLERANCE
        if not (np.isfinite(gaps).all() and gap <= allowed):
            raise ValidationError(
                f"The cached steps differ from a whole pass {how}, by {gap:.2g} of the scores' "
                f"variation; {allowed:g} is allowed."
            )


def _in_one_step(
    steps: Steps, inputs: Mapping[str, NDArray[Any]], tokens: NDArray[np.int64], places: list[int]
) -> NDArray[np.float32]:
    steps.start(inputs)
    return steps.step(tokens)[:, places]


def _finish(path: Path) -> int:
    """Bring a file into the clients' form. Returns the bytes that this adds."""
    if path.name == Path(ENCODER_FILE).name:
        return 0
    before, model = path.stat().st_size, ir.from_proto(load_onnx(path))
    to_client_form(model)
    del model.metadata_props[writing.SEAL_KEY]
    path.write_bytes(ir.to_proto(model).SerializeToString())
    writing.seal(path)
    return path.stat().st_size - before
