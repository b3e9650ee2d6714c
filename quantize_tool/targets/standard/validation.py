"""Validate a `standard` file as tightly as a float model, in spite of the roundings that it adds.

1. Without those roundings, the graph must match PyTorch.
2. With them, onnxruntime's fused kernels must match the graph. The file runs optimised, with each
   rounding's bytes exposed, and then unoptimised, with each stretch between two roundings fed from
   those bytes. So no flipped level is passed on.
3. Their ranges must be right, which range_checks.py checks.
"""

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from quantize_tool.formats.layers import TAP_SUFFIX
from quantize_tool.formats.levels import BYTE_KINDS
from quantize_tool.formats.whole_levels import SHORTCUT_SUFFIX
from quantize_tool.graph.kept_ranges import kept_ranges
from quantize_tool.runtime import reader
from quantize_tool.runtime.layer_table import layer_table, table_layers
from quantize_tool.runtime.session import PROVIDERS, look_for_data_in, session_options
from quantize_tool.support.errors import ValidationError
from quantize_tool.targets.standard import range_checks
from quantize_tool.validation import checks
from quantize_tool.validation.checks import BATCH_SIZES, ExportedFile, Setting, Validation
from quantize_tool.validation.comparison import Difference, difference, expose_inputs, run_session
from quantize_tool.validation.contents import check_contents
from quantize_tool.validation.samples import Probe, make_samples

#: The share of a layer's outputs above their range from which the user is told.
_MOST_CLIPPED = 0.01
_GIVEN = "#given"


def validate_standard(exported: ExportedFile) -> Validation:
    path, file, model = exported.path, exported.file, exported.model
    with exported.reading():
        check_contents(table_layers(file, path), exported.layers, drops_faint_rows=True)
    if file.functions or any(opset.domain for opset in file.opset_import):
        raise ValidationError("The file has operators beyond ONNX's default ones.")
    shapes = reader.read_input_shapes(file)
    samples = make_samples(model, exported.feed, shapes, BATCH_SIZES)
    plain, fused = Setting(False, False), Setting(False, True)
    with plain.blamed():
        twin = _without_added_roundings(file)
        exposed = expose_inputs(twin, model.quantization.quantized_inputs)
        run = partial(run_session, plain.open(twin.SerializeToString(), path.parent))
        largest = max(checks.compare(run, "onnxruntime", sample, exposed) for sample in samples)
        del run, twin
    with fused.blamed():
        stretches = _Stretches(file, path.parent)
        for sample in samples:
            between = "between onnxruntime's fused kernels and the plain graph"
            largest = max(largest, checks.retried(stretches.differences, between, sample))
        clipped = stretches.clipped
        del stretches
        distance = checks.run_as_saved(fused.open(path, path.parent), samples)
    if any("rounds_output" in entry for entry in layer_table(file)):
        range_checks.check_spans(file, kept_ranges(model))
        _check_cost(file, samples[len(BATCH_SIZES) - 1], path.parent)
    notes = [*checks.fixed_sizes(model, shapes), *_notes(file, clipped, distance)]
    return Validation(BATCH_SIZES, largest, checks.TOLERANCE, False, shapes, tuple(notes))


def _check_cost(file: onnx.ModelProto, sample: Probe, folder: Path) -> None:
    tapped = copy.deepcopy(file)
    tapped.graph.node.extend(
        helper.make_node("Identity", [entry["input"]], [tap], tap)
        for entry in layer_table(file)
        if "input" in entry and (tap := f"{entry['name']}{TAP_SUFFIX}")
    )
    exposed = expose_inputs(tapped, sample.model.quantization.quantized_inputs)
    with (plain := Setting(False, False)).blamed():
        results = run_session(plain.open(tapped.SerializeToString(), folder), sample.feed)
    range_checks.check_cost(sample, results, exposed.values)


def _notes(file: onnx.ModelProto, clipped: Mapping[str, float], distance: float) -> list[str]:
    notes = []
    if rounded := sum("rounds_output" in entry for entry in layer_table(file)):
        notes.append(
            f"The file rounds the output of {rounded} convolution(s) to 8 bits, as other runtimes' "
            "int8 kernels need. On the validation inputs, its results then differ from the PyTorch "
            f"model's by up to {distance:.1%} of their range."
        )
    if clipped and max(clipped.values()) > _MOST_CLIPPED:
        name = max(clipped, key=clipped.__getitem__)
        notes.append(
            f"On the validation inputs, {clipped[name]:.0%} of the output of layer {name} lies "
            "above its measured range and is cut off. If real inputs are like those, fit the model "
            "again on more of them."
        )
    return notes


def _roundings(file: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """By the output of each DequantizeLinear that the file adds, its QuantizeLinear."""
    found: dict[str, onnx.NodeProto] = {}
    levels: dict[str, onnx.NodeProto] = {}
    for node in file.graph.node:
        source = levels.get(node.input[0]) if node.input else None
        if node.op_type == "QuantizeLinear" or (source and node.op_type == "Clip"):
            levels[node.output[0]] = source or node
        elif source and node.op_type == "DequantizeLinear":
            if node.input[1:] != source.input[1:]:
                raise ValidationError(
                    f"Value {node.output[0]} is rounded and read with two scales."
                )
            if not node.name.endswith(TAP_SUFFIX):
                found[node.output[0]] = source
    return found


def _without_added_roundings(file: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which only the layers round their input, to the model's own 255 levels."""
    twin = copy.deepcopy(file)
    entries = {entry["name"]: entry for entry in layer_table(twin) if "input" in entry}
    sums = {f"{name}{SHORTCUT_SUFFIX}": entry for name, entry in entries.items()}
    roundings = _roundings(twin)
    producers = {name: node for node in twin.graph.node for name in node.output}

    def unrounded(name: str) -> str:
        return unrounded(roundings[name].input[0]) if name in roundings else name

    nodes = []
    for node in twin.graph.node:
        if entry := entries.get(node.name):
            tap = f"{node.name}{TAP_SUFFIX}"
            if entry["input_kind"] not in BYTE_KINDS:
                nodes.append(helper.make_node("Identity", [unrounded(entry["input"])], [tap], tap))
            if entry["input_kind"] == "int8" and "input_scale" in entry["arrays"]:
                nodes += _clipped_input(twin, node, 0, producers, "zero_point" in entry)
            if node.op_type == "Conv":
                # In a channel with a huge gain, even a bias in whole steps is coarse.
                node.input[2] = bias = f"{node.name}#bias"
                stored = entry["arrays"]["bias"]
                nodes.append(helper.make_node("Cast", [stored], [bias], to=TensorProto.FLOAT))
        else:
            if entry := sums.get(node.name):
                nodes += _clipped_input(twin, node, 1, producers, "residual_zero_point" in entry)
            node.input[:] = [unrounded(name) for name in node.input]
        nodes.append(copy.deepcopy(node))
    del twin.graph.node[:]
    twin.graph.node.extend(nodes)
    return twin


def _clipped_input(
    file: onnx.ModelProto,
    node: onnx.NodeProto,
    place: int,
    producers: Mapping[str, onnx.NodeProto],
    is_unsigned: bool,
) -> list[onnx.NodeProto]:
    low, high, levels, value = (f"{node.name}#{part}" for part in ("low", "high", "levels", "x"))
    for name, bound in {low: 1 - is_unsigned, high: 255 - is_unsigned}.items():
        file.graph.initializer.append(numpy_helper.from_array(np.array(bound, np.uint8), name))
    source, node.input[place] = producers[node.input[place]], value
    return [
        helper.make_node("Clip", [source.input[0], low, high], [levels]),
        helper.make_node(source.op_type, [levels, *source.input[1:]], [value]),
    ]


class _Stretches:
    """The optimised file beside the plain one, which is cut wherever a decision is taken."""

    def __init__(self, file: onnx.ModelProto, folder: Path) -> None:
        nodes, table = file.graph.node, layer_table(file)
        self._quantizers = {n.output[0]: n for n in nodes if n.op_type == "QuantizeLinear"}
        self._constants = {
            t.name: numpy_helper.to_array(t) for t in file.graph.initializer if not t.dims
        }
        self._outputs = [value.name for value in file.graph.output]
        self._owners = _owners(file)
        #: By layer, the largest share of its output that was above the range.
        self.clipped: dict[str, float] = {}
        compared = [entry["input"] for entry in table if "thresholds" in entry["arrays"]]
        compared += [
            n.input[0] for n in nodes if n.name.endswith(TAP_SUFFIX) and n.op_type == "Identity"
        ]
        self._cuts = dict.fromkeys(compared, TensorProto.FLOAT)
        self._cuts |= dict.fromkeys(self._quantizers, TensorProto.UINT8)
        for name in self._cuts.keys() - self._owners.keys():
            del self._cuts[name]
        self._fused = _fused_session(_with_outputs(file, self._cuts), folder)
        self._plain = Setting(False, False).open(self._cut(file).SerializeToString(), folder)

    def _cut(self, file: onnx.ModelProto) -> onnx.ModelProto:
        """Gives what each cut value is computed as, and for bytes what they are rounded from."""
        cut = _with_outputs(file, self._cuts)
        for node in cut.graph.node:
            node.input[:] = [name + _GIVEN * (name in self._cuts) for name in node.input]
        for name, kind in self._cuts.items():
            cut.graph.input.append(helper.make_tensor_value_info(name + _GIVEN, kind, None))
        for node in cut.graph.node:
            if node.op_type == "QuantizeLinear":
                node.op_type = "Identity"
                del node.input[1:]
        for value in cut.graph.output:
            if value.name in self._quantizers:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        return cut

    def differences(self, sample: Probe) -> list[Difference]:
        found = run_session(self._fused, sample.feed)
        given = {name + _GIVEN: found[name] for name in self._cuts}
        expected = run_session(self._plain, sample.feed | given)
        differences = []
        for name in (*self._cuts, *self._outputs):
            owner = self._owners.get(name)
            where = f"The value after layer {owner}" if owner else "The input"
            where = f"Output '{name}'" if name in self._outputs else where
            if name in self._quantizers:
                differences.append(Difference(where, self._gap(name, expected[name], found[name])))
            else:
                differences.append(difference(where, expected[name], found[name]))
        return differences

    def _gap(self, name: str, exact: Tensor, levels: Tensor) -> float:
        """How far the bytes are from being the nearest ones, as a share of all 255."""
        if not exact.numel():
            return 0
        scale, zero_point = (float(self._constants[n]) for n in self._quantizers[name].input[1:])
        position = exact / scale + zero_point
        if owner := self._owners[name]:
            # The low end may cut on purpose, where a ReLU follows.
            share = float((position > 256).float().mean())
            self.clipped[owner] = max(self.clipped.get(owner, 0), share)
        gap = (position.clamp_(0, 255) - levels).abs_().nan_to_num_(255).max()
        return max(float(gap) - 0.5, 0) / 255


def _fused_session(file: onnx.ModelProto, folder: Path) -> onnxruntime.InferenceSession:
    options = session_options(threads=1, kernels=False)
    options.enable_cpu_mem_arena = False
    # Recent releases round a MatMul's float input to 8 bits of their own accord, out of sight.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    look_for_data_in(options, folder)
    return onnxruntime.InferenceSession(file.SerializeToString(), options, PROVIDERS)


def _owners(file: onnx.ModelProto) -> dict[str, str]:
    """For each computed value, the nearest layer before it; empty if there is none."""
    layers, owners = {entry["name"] for entry in layer_table(file)}, dict[str, str]()
    for node in file.graph.node:
        before = next(filter(None, map(owners.get, node.input)), "")
        owners |= dict.fromkeys(node.output, node.name if node.name in layers else before)
    return owners


def _with_outputs(file: onnx.ModelProto, types: Mapping[str, Any]) -> onnx.ModelProto:
    file = copy.deepcopy(file)
    present = {value.name for value in file.graph.output}
    file.graph.output.extend(
        helper.make_tensor_value_info(name, kind, None)
        for name, kind in types.items()
        if name not in present
    )
    return file
