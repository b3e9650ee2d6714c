"""The time that rounded activations save a layer: a fixed rule on shapes, the same everywhere.

Times are in float multiply-adds, for one row of the example. They are those of onnxruntime without
the kernel library, so that no choice makes a file slower there.
"""

from collections.abc import Collection
from operator import itemgetter

from torch import fx

from quantize_tool.capture.nodes import arguments, example_shape, op_name, reachable, value_users
from quantize_tool.capture.site import Call, Site
from quantize_tool.graph.architecture import values_per_row
from quantize_tool.graph.byte_roundings import FLOORS, stays_on_bytes
from quantize_tool.graph.integer_inputs import INT6, suits_winograd
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.schemes.presets import INT8

#: Moving one float to or from a layer, with the steps round it; and reading one float weight.
_FLOAT_VALUE, _FLOAT_WEIGHT = 16, 5
#: What a multiply-add of bytes saves, unless it is depthwise; and what Winograd saves beyond that.
_SAVED_BY_PRODUCT, _SAVED_BY_WINOGRAD = 0.7, 0.1
#: A convolution moves each input and output as one byte in place of four. A Linear rounds each
#: input and scales each output in a pass of its own.
_SAVED_BY_VALUE = {"conv": 8, "linear": -8}
#: Reading a weight as one byte in place of four.
_SAVED_BY_WEIGHT = 4
#: What a layer in integers takes more to start.
_CALL = {"conv": 2.5e5, "linear": 8e5}
#: A Linear finds a range for each row and scales by it, in loops that start anew for each.
_LINEAR_ROW = 4e3
#: Going from floats to bytes or back, or through a curved activation: for a call, and for a value.
_CONVERSION, _CONVERSION_OF_VALUE = 3e5, 16
#: What a value's curved activation takes beyond that. The kernel library looks it up for nothing.
_CURVE_OF_VALUE = 32
#: A layer that saves nothing itself still spares its neighbours two conversions.
_LEAST_SAVED = 2 * _CONVERSION
#: The example may be one short text, and it is the long ones that take time.
_LEAST_TOKENS = 32
#: Winograd takes the 2x2 tiles of at least a 7x7 map.
_LEAST_PIXELS = 48


def float_time(reference: QuantizedModel) -> float:
    """That of all convolutions and Linear layers, with float activations."""
    total = 1.0
    for call, site in _layers(reference).values():
        inputs, outputs = _values(call)
        total += outputs * site.size / site.channels
        total += _FLOAT_VALUE * (inputs + outputs) + _FLOAT_WEIGHT * site.size
    return total


def time_saved(reference: QuantizedModel, kinds: Collection[str]) -> dict[str, dict[str, float]]:
    """By layer, what each of these kinds of activations saves, if it saves anything.

    Convolutions that would pass bytes to each other gain together or not at all.
    """
    layers, found = _layers(reference), dict[str, dict[str, float]]()
    for saved in _chains_that_gain(layers) if INT8 in kinds else ():
        for node, time in saved.items():
            site = layers[node][1]
            own = found.setdefault(site.name, {})
            own[INT8] = own.get(INT8, 0) + max(time, _LEAST_SAVED)
    for name, own in found.items() if INT6 in kinds else ():
        calls = [call for call, site in layers.values() if site.name == name]
        site, outputs = reference.quantization.sites[name], [_values(call)[1] for call in calls]
        is_large = min(outputs) / site.channels >= _LEAST_PIXELS
        if is_large and suits_winograd(site, reference.quantization.capture):
            own[INT6] = own[INT8] + _SAVED_BY_WINOGRAD * sum(outputs) * site.size / site.channels
    return found


Layers = dict[fx.Node, tuple[Call, Site]]


def _layers(reference: QuantizedModel) -> Layers:
    """The calls whose input can be rounded."""
    sites, calls = reference.quantization.sites, reference.quantization.eval_graph.calls
    return {
        call.node: (call, sites[call.site])
        for call in calls
        if call.role.kind in _CALL and call.name in sites[call.site].input_layouts
    }


def _chains_that_gain(layers: Layers) -> list[dict[fx.Node, float]]:
    """With what each layer saves. Others must pay for one that gains only with the library."""
    gains = []
    for chain in _chains(layers):
        saved = {node: _saved_by_int8(*layers[node]) for node in chain if node in layers}
        if (gain := sum(saved.values()) - _conversions(chain, layers)) > 0:
            curved = sum(values_per_row(node) for node in chain if op_name(node) in FLOORS)
            gains.append((gain - _CURVE_OF_VALUE * curved, saved))
    while sum(gain for gain, _ in gains) < 0:
        gains.remove(min(gains, key=itemgetter(0)))
    return [saved for _, saved in gains]


def _chains(layers: Layers) -> list[list[fx.Node]]:
    """Each set of convolutions with the steps on bytes between them, and each Linear alone."""
    convolutions = {node for node, (call, _) in layers.items() if call.role.kind == "conv"}
    on_bytes = reachable(convolutions, lambda node: filter(stays_on_bytes, value_users(node)))

    def neighbours(node: fx.Node) -> list[fx.Node]:
        return [other for other in (*node.all_input_nodes, *node.users) if other in on_bytes]

    chains, seen = [], set[fx.Node]()
    for node in (node for node in layers if node not in seen):
        chains.append(sorted(reachable([node], neighbours)) if node in convolutions else [node])
        seen.update(chains[-1])
    return chains


def _conversions(chain: list[fx.Node], layers: Layers) -> float:
    if layers[chain[0]][0].role.kind != "conv":
        return 0
    inside = set(chain)
    entries = {_input_of(layers[node][0]) for node in chain if node in layers} - inside
    exits = [node for node in chain if not inside.issuperset(value_users(node))]
    curved = [node for node in chain if op_name(node) in FLOORS]
    nodes = (*entries, *exits, *curved)
    return sum(_CONVERSION + _CONVERSION_OF_VALUE * values_per_row(node) for node in nodes)


def _input_of(call: Call) -> fx.Node:
    node: fx.Node = arguments(call.node)[call.role.input or ""]
    return node


def _values(call: Call) -> tuple[float, float]:
    """How many it reads, and how many it writes."""
    inputs, outputs = values_per_row(_input_of(call)), values_per_row(call.node)
    if call.role.kind == "linear" and len(shape := example_shape(call.node)) > 2:
        factor = max(_LEAST_TOKENS * shape[-1] / max(outputs, 1), 1)
        return factor * inputs, factor * outputs
    return inputs, outputs


def _saved_by_int8(call: Call, site: Site) -> float:
    inputs, outputs = _values(call)
    is_depthwise = arguments(call.node).get("groups", 1) == site.channels > 1
    products = 0 if is_depthwise else outputs * site.size / site.channels * _SAVED_BY_PRODUCT
    moves = (inputs + outputs) * _SAVED_BY_VALUE[call.role.kind] + site.size * _SAVED_BY_WEIGHT
    rows = outputs / site.channels * (call.role.kind == "linear")
    return products + moves - _CALL[call.role.kind] - _LINEAR_ROW * rows
