"""The whole validation of one file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch

from quantize_tool.capture.nodes import op_name
from quantize_tool.capture.signature import Feed
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.whole_sums import bias_shift
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.runtime import reader
from quantize_tool.runtime.low_memory import can_fold, low_memory_session
from quantize_tool.runtime.session import release_freed_memory
from quantize_tool.support.errors import InputError, ValidationError, first_line
from quantize_tool.validation.comparison import (
    Difference,
    Exposed,
    expose_inputs,
    output_differences,
    replay,
    run_session,
)
from quantize_tool.validation.contents import check_contents
from quantize_tool.validation.samples import Probe, make_samples

BATCH_SIZES = (1, 2, 5)
#: Of a tensor's largest magnitude. Float32 sums in another order differ by about 1e-6.
TOLERANCE = 1e-3
#: Steps of the user's own that can flip on rounding noise, and that the replay cannot pin.
_DECISIONS = {"sign", "sgn", "round", "floor", "ceil", "gt", "ge", "lt", "le", "topk", "argmax"}
_RETRIES = 3


@dataclass(frozen=True)
class Validation:
    """What a passed validation covered. A failed one raises ValidationError."""

    batch_sizes: tuple[int, ...]
    #: The largest difference found, relative to the largest magnitude in its tensor.
    largest_difference: float
    tolerance: float
    kernels_checked: bool
    #: The shapes that the file takes; a name, such as "batch", stands for a size that may vary.
    input_shapes: dict[str, list[int | str]]
    #: What the user should know although the file passed, such as sizes that it fixes.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SourceValidation(Validation):
    """What the validation of a C source covered, and the memory that the source takes."""

    #: The constants on a 32-bit processor. The code comes on top, and depends on the compiler.
    flash_bytes: int
    #: The arena.
    ram_bytes: int
    #: None if there was none, so that the source was not run.
    compiler: str | None


@dataclass(frozen=True)
class ExportedFile:
    """An ONNX file, and the model that it should hold: on the CPU, in float32 and in eval mode."""

    path: Path
    #: What `path` holds, without its external data. Validation may edit it.
    file: onnx.ModelProto
    model: QuantizedModel
    feed: Feed
    #: The model's own.
    layers: Sequence[PackedLayer]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Check the file's structure. What the block then cannot read in it is invalid too."""
        try:
            onnx.checker.check_model(self.path)
            if len(self.file.graph.output) != len(self.model.quantization.interface.output_names):
                raise ValidationError("The file does not have as many outputs as the model.")
            yield
        except (onnx.checker.ValidationError, InputError) as error:
            raise ValidationError(f"The file is not valid: {first_line(error)}") from error


@dataclass(frozen=True)
class Setting:
    """A way to run a file in onnxruntime."""

    kernels: bool
    optimize: bool
    fold: bool = True

    def open(self, source: Path | bytes, folder: Path) -> Any:
        return low_memory_session(
            source, folder, fold=self.fold, kernels=self.kernels, optimize=self.optimize
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        name = f"optimisation {'on' if self.optimize else 'off'}{', our kernels' * self.kernels}"
        try:
            yield
        except ValidationError as error:
            raise ValidationError(f"{error} ({name})") from error
        except Exception as error:  # onnxruntime's errors share no base class
            raise ValidationError(f"The file does not run ({name}): {first_line(error)}") from error


def validate_own_nodes(exported: ExportedFile) -> Validation:
    """Validate a file that has a node of ours for each layer."""
    check_stored_layers(exported)
    return check_runs(exported)


def check_stored_layers(exported: ExportedFile) -> None:
    with exported.reading():
        check_contents(reader.layers_in(exported.file, exported.path), exported.layers)


def check_runs(exported: ExportedFile, is_edited: bool = False) -> Validation:
    """Run the file in every setting. `is_edited` says that it differs from the one on disk."""
    path, file, model, largest = exported.path, exported.file, exported.model, 0.0
    release_freed_memory()
    shapes = reader.read_input_shapes(file)
    notes = fixed_sizes(model, shapes) + reader.kernel_notes(file)
    samples = make_samples(model, exported.feed, shapes, BATCH_SIZES)
    has_kernels = reader.uses_kernels(file)
    fold = can_fold(file)
    if not fold:
        notes.append("To save memory, validation unpacked the weights layer by layer, not at load.")
    settings = [Setting(False, True, fold), Setting(False, False)]
    if has_kernels:
        settings += [Setting(True, True, fold), Setting(True, False)]
    exposed = expose_inputs(file, model.quantization.quantized_inputs)
    if model.quantization.on_bytes:
        whole = (layer for layer in reader.layers_in(file, path) if layer.factors)
        exposed = replace(exposed, bias_shifts={layer.name: bias_shift(layer) for layer in whole})
    edited = file.SerializeToString() if is_edited or exposed.values else None
    has_streams = any(layer.weight.is_stream for layer in exported.layers)
    # The files of entry points are run as saved once they are together.
    runs_as_saved = edited and not model.quantization.interface.telling_feeds
    for setting in settings:
        # Without optimisation, each run decodes the streams again.
        some = samples[-1:] if has_streams and not setting.optimize else samples
        with setting.blamed():
            run = partial(run_session, setting.open(edited or path, path.parent))
            largest = max(largest, *(compare(run, "onnxruntime", s, exposed) for s in some))
            del run
            if runs_as_saved and setting.optimize:
                run_as_saved(setting.open(path, path.parent), samples)
    return Validation(BATCH_SIZES, largest, TOLERANCE, has_kernels, shapes, tuple(notes))


def fixed_sizes(model: QuantizedModel, shapes: Mapping[str, Sequence[int | str]]) -> list[str]:
    return [
        f"The file takes {spec.name} only as [{', '.join(map(str, shape))}], although the PyTorch "
        "model takes other sizes too."
        for spec, shape in zip(model.quantization.interface.inputs, shapes.values(), strict=False)
        if any(axis in spec.dynamic and isinstance(size, int) for axis, size in enumerate(shape))
    ]


def largest_allowed(differences: Sequence[Difference], between: str) -> float:
    for found in differences:
        if found.size > TOLERANCE:
            raise ValidationError(
                f"{found.where} differs {between} by {found.size:.2g} of its range; "
                f"{TOLERANCE:g} is allowed."
            )
    return max((found.size for found in differences), default=0.0)


def compare(
    run: Callable[[Feed], Mapping[str, torch.Tensor]],
    runner: str,
    sample: Probe,
    exposed: Exposed,
) -> float:
    """The largest difference from PyTorch. `run` gives the outputs, then the exposed values."""

    def differences(sample: Probe) -> list[Difference]:
        if exposed.values:
            return replay(sample.model, sample.feed, run(sample.feed), exposed)
        return output_differences(sample.outputs, run(sample.feed))

    return retried(differences, f"between {runner} and PyTorch", sample)


def retried(measure: Callable[[Probe], list[Difference]], between: str, sample: Probe) -> float:
    """A wrong layer fails on every input, a flipped decision only on the one that hit its edge."""
    graph = sample.model.quantization.eval_graph.trace.module.graph
    decides = any(op_name(node) in _DECISIONS for node in graph.nodes)
    generator = torch.Generator().manual_seed(0)
    for _ in range(1 + _RETRIES * decides):
        differences = measure(sample)
        release_freed_memory()
        if all(found.size <= TOLERANCE for found in differences):
            break
        sample = sample.nudged(generator)
    return largest_allowed(differences, f"{between} for {sample.describe()}")


def run_as_saved(session: Any, samples: Sequence[Probe]) -> float:
    """Exposed values block some fusions, so the file must also run without them.

    Returns the outputs' largest difference from PyTorch's, flipped levels and all.
    """
    largest = 0.0
    for sample in samples:
        for found in output_differences(sample.outputs, run_session(session, sample.feed)):
            if found.size == torch.inf:
                raise ValidationError(f"{found.where} is not finite in onnxruntime.")
            largest = max(largest, found.size)
    return largest
