"""Write a model's ONNX file, with as many sizes left free as export and validation allow.

The model must be on the CPU, in float32 and in eval mode.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.tracing import FreeAxes
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.lowering.lowering import Lowered, lower
from quantize_tool.lowering.ranges import Ranges, has_integer_convolutions
from quantize_tool.runtime.reader import stored_files, stored_size
from quantize_tool.support import seals
from quantize_tool.support.errors import InputError, QuantizeError, ValidationError
from quantize_tool.support.options import Option
from quantize_tool.targets import writing
from quantize_tool.targets.adjusting import adjusted
from quantize_tool.targets.qonnx.validation import validate_qonnx
from quantize_tool.targets.standard.validation import validate_standard
from quantize_tool.targets.writing import TARGETS, Target
from quantize_tool.validation.checks import Validation, target_of, validate_file

#: The metadata entries that go into the ONNX file. The model's source, with its paths, does not.
_PUBLISHED = ("class_names", "preprocessing", "audio")
#: One file takes two more copies of the weights in memory to write, and external data none.
_UNCHECKED_FILE_LIMIT = 100_000_000
#: By target. They are not in its record, since no writer may depend on running a file.
_VALIDATORS = {
    "portable": validate_file,
    "ort": validate_file,
    "standard": validate_standard,
    "qonnx": validate_qonnx,
}


def write_validated(
    model: QuantizedModel,
    feed: Feed,
    path: Path,
    target: Target,
    allowance: int | None,
    ranges: Ranges,
    data_name: str | None,
) -> Validation:
    """Write into a private folder. A file of more than `allowance` bytes is an error."""
    facts = model.quantization.metadata
    metadata = {key: facts[key] for key in _PUBLISHED if facts.get(key) is not None}
    fixed: FreeAxes = {name: [] for name in feed}
    *preferred, fallback = [fixed] if target.fix_shapes else _axis_choices(model)

    def attempt(lowered: Lowered, free: FreeAxes) -> Validation:
        onnx_model = _to_onnx(model, lowered, feed, free, target, metadata, ranges)
        writing.save(onnx_model, path, data_name or path.name)
        _seal(path)
        if allowance is not None and (size := stored_size(path)) > allowance:
            raise QuantizeError(
                f"The file would take {size:,} bytes, where {Option('max_size')} allows "
                f"{allowance:,}. Ask for a little less."
            )
        return _VALIDATORS[target.name](path, model, feed, lowered.layers)

    with adjusted(model, target.adjust) as notes:
        if target.needs_ranges and not ranges and has_integer_convolutions(model):
            notes.append(
                "The checkpoint holds no ranges of its convolutions' outputs, so onnxruntime will "
                "run some of them in float. For int8 speed, convert the model again with "
                f"{Option('target', 'standard')}."
            )
        lowered, causes = lower(model), []
        for free in preferred:
            try:
                validation = attempt(lowered, free)
                break
            except (InputError, ValidationError) as error:
                # Some operators, such as adaptive pooling, export only at a fixed size.
                causes.append(f"The export with free sizes was given up: {error}")
        else:
            validation = attempt(lowered, fallback)
    return replace(validation, notes=(*notes, *validation.notes, *causes))


def validate(model: QuantizedModel, feed: Feed, path: Path) -> Validation:
    if (name := target_of(path)) not in _VALIDATORS:
        raise InputError(f"{path} is for the unknown target '{name}'. Upgrade quantize-tool.")
    with adjusted(model, TARGETS[name].adjust):
        return _VALIDATORS[name](path, model, feed, lower(model).layers)


def write_unchecked(model: QuantizedModel, feed: Feed, path: Path, target: Target) -> None:
    """With free sizes, whatever the target. A large file gets external data beside `path`."""
    with adjusted(model, target.adjust):
        lowered = lower(model)
    *preferred, fallback = _axis_choices(model)
    for free in (*preferred, fallback):
        try:
            onnx_model = _to_onnx(model, lowered, feed, free, target, {}, {})
            return writing.save(onnx_model, path, path.name, _UNCHECKED_FILE_LIMIT)
        except InputError:
            if free is fallback:
                raise


def _to_onnx(
    model: QuantizedModel,
    lowered: Lowered,
    feed: Feed,
    free: FreeAxes,
    target: Target,
    metadata: dict[str, Any],
    ranges: Ranges,
) -> ir.Model:
    interface = model.quantization.interface
    # Two rows where the batch is free, since export fixes an axis of size 1.
    feed = with_rows(feed, interface.batch_axes, 2 if any(free.values()) else 1)
    names = interface.output_names
    return writing.to_onnx(lowered, feed, free, names, target, metadata, ranges)


def _axis_choices(model: QuantizedModel) -> list[FreeAxes]:
    specs, axes = model.quantization.interface.inputs, model.quantization.interface.batch_axes
    everything = {spec.name: list(spec.dynamic) for spec in specs}
    batch_only = {spec.name: [axes[spec.name]] if spec.name in axes else [] for spec in specs}
    return [everything] if everything == batch_only else [everything, batch_only]


def _seal(path: Path) -> None:
    """Protobuf joins a field that follows a message to it, so the seal comes last in the file."""
    entry = onnx.StringStringEntryProto(key="quantize_tool.seal", value=json.dumps(seals.BLANK))
    ending = onnx.ModelProto(metadata_props=[entry]).SerializeToString()
    for file in stored_files(path):
        with file.open("ab") as stream:
            stream.write(ending if file == path else seals.BLANK.encode())
        seals.seal(file)
