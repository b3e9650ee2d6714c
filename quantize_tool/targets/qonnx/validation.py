"""Validate a `qonnx` file in onnxruntime, and with the qonnx package's executor and clean-up."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from quantize_tool.capture.signature import Feed
from quantize_tool.formats.layers import TAP_SUFFIX, PackedLayer
from quantize_tool.formats.levels import INPUT_LEVELS
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.runtime import reader
from quantize_tool.support.errors import InputError, ValidationError, first_line
from quantize_tool.targets.qonnx.weights import QONNX_DOMAIN, WEIGHT_SUFFIX, integer_weights
from quantize_tool.validation import checks
from quantize_tool.validation.checks import BATCH_SIZES, ExportedFile, Setting, Validation
from quantize_tool.validation.comparison import Exposed, difference, expose_inputs, run_session
from quantize_tool.validation.samples import Probe, make_samples, single_rows

_Runner = Callable[[Feed], Mapping[str, Tensor]]
_NO_PACKAGE = (
    "The qonnx package is not installed, so the file was run only in onnxruntime, with our own "
    "definitions of Quant and BipolarQuant. `pip install qonnx` adds its executor and clean-up."
)


def validate_qonnx(exported: ExportedFile) -> Validation:
    path, file, model, layers = exported.path, exported.file, exported.model, exported.layers
    with exported.reading():
        onnx.load_external_data_for_model(file, str(path.parent))
        _check_weights(file, layers)
    shapes = reader.read_input_shapes(file)
    samples = _single_rows(model, exported.feed, shapes)
    levels = _Levels(file, model, layers)
    with (setting := Setting(False, False)).blamed():
        session = setting.open(levels.file.SerializeToString(), path.parent)
        run = levels.reading(partial(run_session, session))
        largest = max(
            checks.compare(run, "onnxruntime", s, Exposed(levels.exposed)) for s in samples
        )
    notes = _unfixed_inputs(model, layers)
    if find_spec("qonnx") is None:
        notes.append(_NO_PACKAGE)
    else:
        largest = max(largest, _check_with_package(file, levels, samples[0]))
    return Validation((1,), largest, checks.TOLERANCE, False, shapes, tuple(notes))


def _check_weights(file: onnx.ModelProto, layers: Sequence[PackedLayer]) -> None:
    """One wrong weight hides in the run of the file. A wrong gain, bias or threshold does not."""
    sources = {node.name: node.input[0] for node in file.graph.node if node.input}
    stored = {tensor.name: tensor for tensor in file.graph.initializer}
    for layer in layers:
        tensor = stored.get(sources.get(f"{layer.name}{WEIGHT_SUFFIX}", ""))
        if tensor is None:
            raise ValidationError(f"The file lacks layer {layer.name}.")
        found, expected = numpy_helper.to_array(tensor), integer_weights(layer)[0]
        # A channel's sign may be in its gain instead, which the run checks.
        rest = tuple(set(range(expected.ndim)) - {int(layer.kind == "Linear")})
        if found.shape != expected.shape or not np.all(
            (found == expected).all(rest) | (found == -expected).all(rest)
        ):
            raise ValidationError(f"Layer {layer.name}: its weights differ from the model's.")


def _single_rows(
    model: QuantizedModel, feed: Feed, shapes: Mapping[str, Sequence[int | str]]
) -> list[Probe]:
    """Several different rows, each as a batch of one."""
    rows = max(BATCH_SIZES)
    singles = single_rows(model, make_samples(model, feed, shapes, [rows])[0].feed, rows)
    for name, x in singles[0].items():
        if list(x.shape) != shapes[name]:
            raise InputError(
                f"The file takes {name} only as {shapes[name]}, and a row of the example is "
                f"{list(x.shape)}. Give an example of the size that was exported."
            )
    return [Probe(model, single) for single in singles]


def _unfixed_inputs(model: QuantizedModel, layers: Sequence[PackedLayer]) -> list[str]:
    fixed = {layer.name for layer in layers if layer.input_scale is not None}
    calls = [call for call in model.quantization.quantized_inputs if call not in fixed]
    if not calls:
        return []
    return [
        f"The input of {len(calls)} layer(s), such as {calls[0]}, is not quantized by a Quant node "
        "with a fixed scale, which a circuit needs. In a recipe, give them float activations, or "
        "a Linear layer int6, which has a fixed range."
    ]


class _Levels:
    """The file with each quantizer exposed: a fixed one by its levels, any other by its input."""

    def __init__(
        self, file: onnx.ModelProto, model: QuantizedModel, layers: Sequence[PackedLayer]
    ) -> None:
        self.file, self._output_count = copy.deepcopy(file), len(file.graph.output)
        products = {node.name: node for node in file.graph.node}
        producers = {node.output[0]: node for node in self.file.graph.node}
        scalars = {t.name: numpy_helper.to_array(t) for t in file.graph.initializer if not t.dims}
        fixed = {layer.name: layer for layer in layers if layer.input_scale is not None}
        others = [call for call in model.quantization.quantized_inputs if call not in fixed]
        self.exposed = dict(expose_inputs(self.file, others).values)
        #: By key in the results: its value, the axis of its channels, and the step and offset that
        #: turn it into bytes.
        self._as_bytes: dict[str, tuple[str, int, float, int]] = {}
        unsigned_bytes = []
        for name, layer in fixed.items():
            value = products[name].input[0] if name in products else ""
            node = producers.get(value)
            while node is not None and node.domain != QONNX_DOMAIN:
                node = producers.get(node.input[0])
            if node is None or node.input[1] not in scalars:
                raise ValidationError(f"The file lacks the input quantizer of layer {name}.")
            if layer.input_kind == "int8":
                flags = {attribute.name: attribute for attribute in node.attribute}
                if flags["narrow"].i != flags["signed"].i:
                    raise ValidationError(f"Layer {name}: its input has the wrong levels.")
                unsigned_bytes.append(flags["narrow"])
            offset = -INPUT_LEVELS[layer.input_kind][0]
            offset += layer.zero_point * (layer.thresholds is None or any(layer.pads))
            key = self.exposed[name] = f"{name}{TAP_SUFFIX}"
            axis = -1 if layer.kind == "Linear" else 1
            self._as_bytes[key] = value, axis, float(scalars[node.input[1]]), offset
        for narrow in unsigned_bytes:
            narrow.i = 1  # The model has no 256th level.
        values = {value for value, *_ in self._as_bytes.values()}
        self.file.graph.output.extend(v for v in file.graph.value_info if v.name in values)

    def without_exposure(self) -> onnx.ModelProto:
        """For the package, which gives every value anyway and takes none that is listed twice."""
        file = copy.deepcopy(self.file)
        del file.graph.output[self._output_count :]
        return file

    def reading(self, run: _Runner) -> _Runner:
        """`run`, with the results of Quant nodes as the bytes that the replay takes."""

        def read(feed: Feed) -> dict[str, Tensor]:
            found = run(feed)
            results = {value.name: found[value.name] for value in self.file.graph.output}
            for key, (name, axis, step, offset) in self._as_bytes.items():
                results[key] = (found[name] / step + offset).round().byte().movedim(axis, -1)
            return results

        return read


def _check_with_package(file: onnx.ModelProto, levels: _Levels, sample: Probe) -> float:
    """The executor against PyTorch, and the cleaned file against the file as it is."""
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx
    from qonnx.util.cleanup import cleanup_model

    def execute(wrapped: ModelWrapper, feed: Feed) -> dict[str, Tensor]:
        # The clean-up renames the inputs.
        arrays = {
            v.name: x.numpy() for v, x in zip(wrapped.graph.input, feed.values(), strict=True)
        }
        values = execute_onnx(wrapped, arrays, return_full_exec_context=True)
        return {name: torch.tensor(x) for name, x in values.items() if name}

    try:
        with warnings.catch_warnings(action="ignore"):
            run = levels.reading(partial(execute, ModelWrapper(levels.without_exposure())))
            largest = checks.compare(run, "qonnx's executor", sample, Exposed(levels.exposed))
            cleaned = cleanup_model(wrapped := ModelWrapper(file))
            before, after = execute(wrapped, sample.feed), execute(cleaned, sample.feed)
    except ValidationError:
        raise
    except Exception as error:  # The package raises plain exceptions and assertions.
        raise ValidationError(
            f"The qonnx package fails on the file: {first_line(error)}"
        ) from error
    differences = [
        difference(f"Output '{old.name}'", before[old.name], after[new.name])
        for old, new in zip(file.graph.output, cleaned.graph.output, strict=True)
    ]
    return max(largest, checks.largest_allowed(differences, "after qonnx's clean-up"))
