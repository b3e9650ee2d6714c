"""The whole validation of one file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch

from quantize_tool.capture.nodes import op_name
from quantize_tool.capture.signature import Feed
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.runtime import reader
from quantize_tool.runtime.low_memory import can_fold, low_memory_session
from quantize_tool.runtime.session import release_freed_memory
from quantize_tool.support.errors import InputError, ValidationError, first_line
from quantize_tool.validation.comparison import (
    Difference,
    expose_inputs,
    output_differences,
    replay,
    run_session,
)
from quantize_tool.validation.contents import check_contents
from quantize_tool.validation.rounding import rounding_differences, without_rounding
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


def target_of(path: Path) -> str:
    reader.check_name(path)
    target = reader.read_metadata(reader.load_onnx(path)).get("target")
    if target is None:
        raise InputError(f"{path} was not written by quantize-tool. Give a file that it exported.")
    return str(target)


@contextmanager
def checked_file(path: Path, model: QuantizedModel) -> Iterator[onnx.ModelProto]:
    """The file, once its structure is checked. What the block cannot read in it is invalid too."""
    file = reader.load_onnx(path)
    try:
        onnx.checker.check_model(path)
        if len(file.graph.output) != len(model.quantization.interface.output_names):
            raise ValidationError("The file does not have as many outputs as the model.")
        yield file
    except (onnx.checker.ValidationError, InputError) as error:
        raise ValidationError(f"The file is not valid: {first_line(error)}") from error


def validate_file(
    path: Path, model: QuantizedModel, feed: Feed, layers: Sequence[PackedLayer]
) -> Validation:
    """A file with our own nodes, against a model on the CPU, in float32 and in eval mode.

    `layers` are the model's own.
    """
    with checked_file(path, model) as file:
        check_contents(reader.read_layers(path), layers)
    target = reader.read_metadata(file)["target"]
    release_freed_memory()
    shapes = reader.read_input_shapes(file)
    notes = fixed_sizes(model, shapes) + reader.kernel_notes(file)
    samples = make_samples(model, feed, shapes, BATCH_SIZES)
    has_kernels = reader.uses_kernels(file)
    fold = can_fold(file)
    if not fold:
        notes.append("To save memory, validation unpacked the weights layer by layer, not at load.")
    settings = [Setting(False, True, fold), Setting(False, False)]
    if has_kernels:
        settings += [Setting(True, True, fold), Setting(True, False)]
    with (plain := Setting(False, True)).blamed():
        found = rounding_differences(file, lambda source: plain.open(source, path.parent))
        largest = largest_allowed(list(found), "with and without rounding")
    exposed = expose_inputs(file, model.quantization.quantized_inputs)
    rounds = without_rounding(file)
    if target == "ort" and not rounds:
        notes.append(
            "The ort target gains nothing, as no Linear layer is below 8 bits. "
            "A portable file can also use the kernel library."
        )
    edited = file.SerializeToString() if rounds or exposed else None
    del file
    for setting in settings:
        with setting.blamed():
            run = partial(run_session, setting.open(edited or path, path.parent))
            largest = max(largest, *(compare(run, "onnxruntime", s, exposed) for s in samples))
            del run
            if edited and setting.optimize:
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
    exposed: Mapping[str, str],
) -> float:
    """The largest difference from PyTorch. `run` gives the outputs, then the exposed values."""

    def differences(sample: Probe) -> list[Difference]:
        if exposed:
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
