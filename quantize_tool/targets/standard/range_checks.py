"""Check the ranges of the roundings that a `standard` file adds to the model's own.

The other checks leave those roundings out, or take them as given. So each must span the range that
was measured for it, and together they must not cost much more than the model's own.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, fx

from quantize_tool.graph.byte_roundings import FLOORS
from quantize_tool.graph.kept_ranges import Ranges, kept_ranges
from quantize_tool.graph.quantizer_nodes import quantize_input
from quantize_tool.graph.walk import Walk
from quantize_tool.runtime.layer_table import layer_table
from quantize_tool.support.errors import ValidationError
from quantize_tool.validation.comparison import with_shape
from quantize_tool.validation.samples import Probe

#: The error that added roundings may always cause in a layer's input, as a share of its RMS.
_HARMLESS = 0.1
#: The same where the ranges are from other rows. The inputs may then be noise or zeros, which a
#: good file cuts off: MobileNetV2 reaches 0.25.
_HARMLESS_ELSEWHERE = 0.35
#: Beyond that, as a multiple of the largest that its own quantizers cause. Inputs unlike the
#: measured ones raise both, and so does a network whose channels differ widely in size.
_TIMES_OWN = 3
#: The steps between a layer's product and the rounding of its sum.
_ACTIVATIONS = ("Relu", "Clip")


def check_spans(file: onnx.ModelProto, measured: Ranges) -> None:
    """Each added rounding against the model's `measured` ranges, or else those in the file."""
    table = layer_table(file)
    scalars = {t.name: numpy_helper.to_array(t) for t in file.graph.initializer if not t.dims}
    own = [float(scalars[name]) for e in table if (name := e["arrays"].get("input_scale"))]
    own += [entry["residual_scale"] for entry in table if "residual_scale" in entry]
    products = {node.name: node for node in file.graph.node}
    readers = {node.input[0]: node for node in reversed(file.graph.node) if node.input}
    for entry in table:
        span = measured.get(name := entry["name"], entry.get("rounds_output"))
        node = readers.get(products[name].output[0]) if name in products else None
        if "rounds_output" not in entry or not isinstance(span, list | tuple):
            continue
        low, high = span
        if node is not None and node.op_type in _ACTIVATIONS:
            low, high = 0, min(high, 6) if node.op_type == "Clip" else high
            node = readers.get(node.output[0])
        if node is None or node.op_type != "QuantizeLinear":
            raise ValidationError(f"The file lacks the rounding after layer {name}.")
        scale, zero_point = (float(scalars[constant]) for constant in node.input[1:])
        least, most = -zero_point * scale, (255 - zero_point) * scale
        # The low end is cut on purpose where an activation gives zero anyway.
        lows = [max(low, floor) for floor in (-np.inf, *FLOORS.values())]
        slack = scale + 1e-6
        fits = abs(most - high) <= slack and any(abs(least - end) <= slack for end in lows)
        if not fits and scale not in own:
            raise ValidationError(
                f"The file rounds the output of layer {name} over {least:.4g} to {most:.4g}, but "
                f"its measured range is {low:.4g} to {high:.4g}. Export it again."
            )


def check_cost(sample: Probe, results: Mapping[str, Tensor], exposed: Mapping[str, str]) -> None:
    """`results` are those of the file with all its roundings."""
    own = max(_error(x, rounded) for _, x, rounded in _quantized_inputs(_walk(sample)))
    harmless = _HARMLESS_ELSEWHERE if kept_ranges(sample.model) else _HARMLESS
    for where, added in added_errors(sample, results, exposed):
        if added > max(harmless, _TIMES_OWN * own):
            raise ValidationError(
                f"{where} is off by {added:.0%} in the file, where the model's own rounding "
                f"causes at most {own:.1%}: a rounding before it has the wrong range. Convert the "
                "model again, on rows like those that it will meet."
            )


@torch.no_grad()
def added_errors(
    sample: Probe, results: Mapping[str, Tensor], exposed: Mapping[str, str]
) -> Iterator[tuple[str, float]]:
    """At each quantizer and output. PyTorch goes on from the file's value, so none add up."""
    walk = _walk(sample)
    for node, x, rounded in _quantized_inputs(walk):
        where = f"The input of layer {(call := str(node.args[1]))}"
        quantizer = sample.model.quantization.input_quantizer(call)
        walk.values[node] = quantizer(with_shape(where, x, results[exposed[call]]))
        yield where, _error(rounded, walk.values[node])
    for expected, (name, y) in zip(walk.outputs, results.items(), strict=False):
        if expected.is_floating_point():
            yield f"Output '{name}'", _error(expected, with_shape(name, expected, y))


def _walk(sample: Probe) -> Walk:
    return Walk(sample.model, {name: tensor.clone() for name, tensor in sample.feed.items()})


@torch.no_grad()
def _quantized_inputs(walk: Walk) -> Iterator[tuple[fx.Node, Tensor, Tensor]]:
    """Each quantizer's node, input and result."""
    for node in walk:
        if node.target is quantize_input:
            yield node, walk.value(node.args)[2], walk.result(node)


def _error(expected: Tensor, found: Tensor) -> float:
    gap, size = ((x.nan_to_num(0, 0, 0).double().norm()) for x in (found - expected, expected))
    return float(gap / size) if size else 0.0
