"""The time that rounded activations save a layer: a fixed rule on shapes, the same everywhere.

Times are in float multiply-adds, for one row of the example.
"""

import math
from collections.abc import Collection

from quantize_tool.capture.batch_axis import TRACED_ROWS
from quantize_tool.capture.capture import Capture
from quantize_tool.capture.nodes import arguments, example_shape
from quantize_tool.capture.site import Call, Site
from quantize_tool.graph.integer_inputs import INT6, suits_winograd
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.schemes.presets import INT8

#: Moving one float to or from a layer, with the steps round it; and reading one float weight.
_FLOAT_VALUE, _FLOAT_WEIGHT = 16, 5
#: Of a float multiply-add: one of bytes, and what stands for one with Winograd.
_PRODUCT = {INT8: 0.3, INT6: 0.2}
#: A convolution moves each input and output as one byte in place of four. A Linear rounds each
#: input and scales each output in a pass of its own.
_SAVED_BY_VALUE = {"conv": 8, "linear": -8}
#: Reading a weight as one byte or less in place of four.
_SAVED_BY_WEIGHT = 4
#: The further nodes of a layer, at about a microsecond each.
_CALL = {"conv": 1e5, "linear": 8e5}
#: The example may be one short text, and it is the long ones that take time.
_LEAST_TOKENS = 32
#: Winograd takes the 2x2 tiles of at least a 7x7 map.
_LEAST_PIXELS = 48


def float_time(reference: QuantizedModel) -> float:
    """That of all convolutions and Linear layers, with float activations."""
    quantization, total = reference.quantization, 1.0
    for call in (call for call in quantization.eval_graph.calls if call.role.kind in _CALL):
        site, (inputs, outputs) = quantization.sites[call.site], _values(call)
        total += outputs * site.size / site.channels
        total += _FLOAT_VALUE * (inputs + outputs) + _FLOAT_WEIGHT * site.size
    return total


def time_saved(reference: QuantizedModel, kinds: Collection[str]) -> dict[str, dict[str, float]]:
    """By layer, what each of these kinds of activations saves, if it saves anything."""
    quantization, found = reference.quantization, dict[str, dict[str, float]]()
    for call in quantization.eval_graph.calls:
        site = quantization.sites[call.site]
        if call.role.kind in _CALL and call.name in site.input_layouts:
            own = found.setdefault(site.name, dict.fromkeys(kinds, 0.0))
            for kind in kinds:
                own[kind] += _saved(call, site, quantization.capture, kind)
    gains = {name: {k: x for k, x in own.items() if x > 0} for name, own in found.items()}
    return {name: own for name, own in gains.items() if INT8 in own}


def _values(call: Call) -> tuple[float, float]:
    """How many it reads, and how many it writes."""
    nodes = arguments(call.node)[call.role.input or ""], call.node
    inputs, outputs = (abs(math.prod(example_shape(node))) / TRACED_ROWS for node in nodes)
    if call.role.kind == "linear" and len(shape := example_shape(call.node)) > 2:
        factor = max(_LEAST_TOKENS * shape[-1] / max(outputs, 1), 1)
        return factor * inputs, factor * outputs
    return inputs, outputs


def _saved(call: Call, site: Site, captured: Capture, kind: str) -> float:
    inputs, outputs = _values(call)
    if kind == INT6 and not (
        outputs / site.channels >= _LEAST_PIXELS and suits_winograd(site, captured)
    ):
        return -math.inf
    products = outputs * site.size / site.channels * (1 - _PRODUCT[kind])
    moves = (inputs + outputs) * _SAVED_BY_VALUE[call.role.kind] + site.size * _SAVED_BY_WEIGHT
    return products + moves - _CALL[call.role.kind]
