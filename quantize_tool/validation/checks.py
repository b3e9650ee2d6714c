"""The whole validation of one file."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

from quantize_tool.errors import InputError, ValidationError, first_line
from quantize_tool.graph.calling import Feed, resize
from quantize_tool.graph.model import QuantizedModel, run
from quantize_tool.graph.nodes import op_name
from quantize_tool.layers import KERNEL_DOMAIN, PackedLayer
from quantize_tool.runtime.library import find_library
from quantize_tool.runtime.reader import load_onnx, read_layers, read_metadata
from quantize_tool.runtime.session import session_options
from quantize_tool.validation.contents import check_contents
from quantize_tool.validation.replay import difference, expose_inputs, replay, run_session

BATCH_SIZES = (1, 2, 5)
#: By target. Float32 sums in another order differ by about 1e-6; MatMulNBits rounds to 8 bits.
TOLERANCES = {"portable": 1e-3, "ort": 1e-1}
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


def validate_file(
    path: Path, model: QuantizedModel, feed: Feed, layers: Sequence[PackedLayer]
) -> Validation:
    """`layers` are the model's own. It must be on the CPU, in float32 and in eval mode."""
    file = load_onnx(path)
    target = read_metadata(file).get("target")
    if target not in TOLERANCES:
        raise InputError(f"{path} was not written by quantize-tool. Give a file that it exported.")
    try:
        onnx.checker.check_model(path)
        check_contents(read_layers(path), layers, complete=target == "portable")
    except (onnx.checker.ValidationError, InputError) as error:
        raise ValidationError(f"The file is not valid: {first_line(error)}") from error
    feeds = _feeds(model, feed, file)
    has_kernels = bool(find_library()) and any(n.domain == KERNEL_DOMAIN for n in file.graph.node)
    exposed = expose_inputs(file, model.quantization.quantized_inputs)
    source = file.SerializeToString() if exposed else str(path)
    del file
    largest = 0.0
    for kernels, optimize in itertools.product({False, has_kernels}, (True, False)):
        setting = f"optimisation {'on' if optimize else 'off'}{', our kernels' * kernels}"
        try:
            session = _open(source, path, kernels, optimize)
            for sample in feeds:
                largest = max(
                    largest, _compare(model, session, sample, exposed, TOLERANCES[target])
                )
            del session
            if exposed and optimize:
                _run_untouched(model, _open(str(path), path, kernels, optimize), feeds)
        except ValidationError as error:
            raise ValidationError(f"{error} ({setting})") from error
        except Exception as error:  # onnxruntime's errors share no base class
            raise ValidationError(
                f"The file does not run ({setting}): {first_line(error)}"
            ) from error
    return Validation(BATCH_SIZES, largest, TOLERANCES[target], has_kernels)


def _open(source: str | bytes, path: Path, kernels: bool, optimize: bool) -> Any:
    options = session_options(threads=None, kernels=kernels, optimize=optimize)
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    folder_key = "session.model_external_initializers_file_folder_path"
    if isinstance(source, bytes):
        options.add_session_config_entry(folder_key, str(path.parent))
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _feeds(model: QuantizedModel, feed: Feed, file: onnx.ModelProto) -> list[Feed]:
    """The example at each batch size, and at another length or image size if that is free."""
    specs = model.quantization.capture.inputs
    if [value.name for value in file.graph.input] != list(feed):
        raise ValidationError(f"The file's inputs are not the model's ({', '.join(feed)}).")
    feeds = [
        {s.name: resize(feed[s.name], 0, rows) if 0 in s.dynamic else feed[s.name] for s in specs}
        for rows in BATCH_SIZES
    ]
    free = [
        (value.name, axis)
        for value in file.graph.input
        for axis, size in enumerate(value.type.tensor_type.shape.dim)
        if size.dim_param and (axis or value.name != specs[0].name)
        if axis or size.dim_param != "batch"
    ]
    for change in (lambda size: size + 1, lambda size: size // 2, lambda size: size * 2)[
        : 3 * bool(free)
    ]:
        other = dict(feeds[0])
        for name, axis in free:
            other[name] = resize(other[name], axis, change(other[name].shape[axis]))
        try:
            with torch.no_grad():
                run(model, {name: x.clone() for name, x in other.items()})
        except (RuntimeError, IndexError, ValueError):  # The model itself does not take this size.
            continue
        return [*feeds, other]
    return feeds


def _compare(
    model: QuantizedModel, session: Any, feed: Feed, exposed: dict[str, str], tolerance: float
) -> float:
    """A wrong layer fails on every input, a flipped decision only on the one that hit its edge."""
    graph = model.quantization.eval_graph.trace.module.graph
    decides = any(op_name(node) in _DECISIONS for node in graph.nodes)
    generator = torch.Generator().manual_seed(0)
    for _ in range(1 + _RETRIES * decides):
        differences = replay(model, feed, run_session(session, feed), exposed)
        wrong = next((found for found in differences if found.size > tolerance), None)
        if wrong is None:
            return max(found.size for found in differences)
        feed = {
            name: x * (1 + 0.01 * torch.randn(x.shape, generator=generator, dtype=x.dtype))
            if x.is_floating_point()
            else x
            for name, x in feed.items()
        }
    assert wrong is not None
    rows = len(next(iter(feed.values())))
    raise ValidationError(
        f"{wrong.where} differs between onnxruntime and PyTorch by {wrong.size:.2g} of its range "
        f"at batch size {rows}; {tolerance:g} is allowed."
    )


@torch.no_grad()
def _run_untouched(model: QuantizedModel, session: Any, feeds: Sequence[Feed]) -> None:
    """Exposed values block some fusions, so the file must also run as it was saved."""
    for feed in feeds:
        ours = run(model, {name: x.clone() for name, x in feed.items()})
        for expected, (name, found) in zip(ours, run_session(session, feed).items(), strict=True):
            if difference(f"Output '{name}'", expected, found).size == torch.inf:
                raise ValidationError(f"Output '{name}' is not finite in onnxruntime.")
