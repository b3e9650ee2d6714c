"""The FX pass: route weights and layer inputs through their quantizers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from quantize_tool.capture.nodes import (
    arguments,
    copy_module,
    in_place_updates,
    mutates,
    op_name,
    value_users,
    writers_of,
)
from quantize_tool.capture.site import Call, Site
from quantize_tool.capture.site_finding import find_calls, is_view
from quantize_tool.capture.tracing import Trace
from quantize_tool.formats.levels import InputKind
from quantize_tool.graph.byte_roundings import ByteRoundings, round_to_bytes
from quantize_tool.graph.quantizer_nodes import insert_quantizer, quantize_input, quantize_weight
from quantize_tool.graph.shortcuts import round_shortcuts
from quantize_tool.schemes.activations import InputQuantizer


@dataclass(frozen=True)
class Rewritten:
    """A graph with quantizer nodes. It holds no tensors and never changes, so copies share it."""

    trace: Trace
    calls: tuple[Call, ...]
    #: The calls whose input quantizer took the place of a ReLU.
    rectifying: frozenset[str]
    #: The calls whose quantized input is also their block's shortcut.
    shortcuts: frozenset[str]
    roundings: ByteRoundings

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rewritten":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        calls = [_with_nodes(call, lambda node: node.name) for call in self.calls]
        return _unpickled, (self.trace, calls, self.rectifying, self.shortcuts, self.roundings)


def _with_nodes(call: Call, function: Callable[[Any], Any]) -> Call:
    node, root, operand = map(function, (call.node, call.root, call.operand))
    return replace(call, node=node, root=root, operand=operand)


def _unpickled(trace: Trace, calls: list[Call], *choices: Any) -> Rewritten:
    nodes = {node.name: node for node in trace.module.graph.nodes}
    return Rewritten(trace, tuple(_with_nodes(call, nodes.get) for call in calls), *choices)


def rewrite(
    source: Trace,
    sites: Mapping[str, Site],
    quantized_sites: set[str],
    inputs: Mapping[str, InputQuantizer],
    on_bytes: Mapping[str, InputKind],
    rounds_shortcuts: bool,
    like: Rewritten | None,
) -> Rewritten:
    """A copy of the trace with quantizers.

    Args:
        source: The float graph.
        sites: All of the model's weights.
        quantized_sites: Those that get a quantizer.
        inputs: By call, the quantizer of its input, unless that is bytes.
        on_bytes: By call, the bytes that a convolution takes.
        rounds_shortcuts: Whether a shortcut may take the levels of one of `inputs`.
        like: The eval graph, whose choices any other graph follows.
    """
    trace = Trace(copy_module(source.module), source.state_names)
    graph = trace.module.graph
    calls = find_calls(trace, {site.parameter: site.size for site in sites.values()})
    routed: set[fx.Node] = set()
    quantizers: dict[fx.Node, InputQuantizer] = {}
    for call in calls:
        if call.site in quantized_sites and call.root not in routed:
            readers = call.root.users.keys() - in_place_updates(call.root)
            quantizer = insert_quantizer(min(readers), quantize_weight, call.site, call.root)
            for reader in readers:
                reader.replace_input_with(call.root, quantizer)
            routed.add(call.root)
        if call.name in inputs and call.role.input and call.role.kind != "embedding":
            x = arguments(call.node)[call.role.input]
            quantizer = insert_quantizer(call.node, quantize_input, call.name, x)
            call.node.replace_input_with(x, quantizer)
            quantizers[quantizer] = inputs[call.name]
    may_shortcut = like.shortcuts if like else None if rounds_shortcuts else frozenset()
    shortcuts = round_shortcuts(quantizers, may_shortcut)
    eligible = {name for name, quantizer in inputs.items() if quantizer.replaces_relu}
    rectifying = _remove_relus(graph, set(like.rectifying) if like else eligible)
    last = {call.name for call in calls if call.site in sites and sites[call.site].is_last}
    roundings = round_to_bytes(trace, calls, on_bytes, last, like.roundings if like else None)
    trace.module.recompile()
    return Rewritten(trace, tuple(calls), rectifying, shortcuts, roundings)


def _remove_relus(graph: fx.Graph, eligible: set[str]) -> frozenset[str]:
    rectifying: set[str] = set()
    for relu in [node for node in graph.nodes if op_name(node) == "relu"]:
        source, users = relu.all_input_nodes[0], value_users(relu)
        names = {str(user.args[1]) for user in users if user.target is quantize_input}
        # In place, the ReLU also feeds whatever else reads that memory.
        shared = mutates(relu) and (len(source.users) > 1 or is_view(source))
        shared = shared or any(writer > relu for writer in writers_of(source))
        if users and len(names) == len(users) and names <= eligible and not shared:
            relu.replace_all_uses_with(source)
            graph.erase_node(relu)
            rectifying |= names
    return frozenset(rectifying)
