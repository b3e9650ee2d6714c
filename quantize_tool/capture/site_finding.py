"""Find the weights that layers use, and each call that uses them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, fx, nn

from quantize_tool.capture.frozen import exact_step, fixed_tables
from quantize_tool.capture.nodes import (
    ancestors,
    arguments,
    example_shape,
    op_name,
    reachable,
    value_users,
    writers_of,
)
from quantize_tool.capture.operators import OPTIONAL_KINDS, PICKS, VIEWS, Role, weight_operands
from quantize_tool.capture.site import Call, Site
from quantize_tool.capture.tracing import Trace
from quantize_tool.schemes.activations import InputLayout

_WEIGHT_SUFFIX = re.compile(r"\.(weight(_v|_orig)?|parametrizations\.weight\.original\d*)$")
_SMALLEST_TABLE = 4096


def layer_name(parameter: str) -> str:
    return _WEIGHT_SUFFIX.sub("", parameter)


def find_calls(trace: Trace, parameters: Mapping[str, int]) -> list[Call]:
    """Each use of a weight in the graph. `parameters` gives the size of each possible weight."""
    graph = trace.module.graph
    names = trace.state_nodes
    varying = reachable(trace.input_nodes, lambda node: node.users)
    calls: list[Call] = []
    counts: Counter[str] = Counter()
    operands = [
        (node, role, operand, root)
        for node in graph.nodes
        for role, operand in weight_operands(node)
        if (root := _root(operand, role)) not in varying
        if (root in names and _is_matrix(root) if role.is_general else operand not in varying)
        # A position table of fixed length is looked up without a glance at the inputs.
        if node in varying or role.kind == "embedding"
    ]
    inside_weights = ancestors([found[3] for found in operands])
    for node, role, operand, root in operands:
        if node not in inside_weights:
            sources = {names.get(n) for n in ancestors([root])}
            candidates = [name for name in parameters if name in sources]
            if not candidates or (role.kind == "elementwise" and root not in names):
                continue
            parameter = max(candidates, key=parameters.__getitem__)
            site = layer_name(parameter)
            name = f"{site}#{counts[site]}" if counts[site] else site
            counts[site] += 1
            calls.append(Call(name, site, parameter, role, node, root, operand))
    taken = ancestors([call.root for call in calls])
    for root, name in names.items():
        is_free = root not in taken and layer_name(name) not in counts and bool(root.users)
        if parameters.get(name, 0) >= _SMALLEST_TABLE and is_free and _is_table(root):
            axis = next(axis for axis, size in enumerate(example_shape(root)) if size > 1)
            site, role = layer_name(name), Role("table", "", None, axis)
            calls.append(Call(site, site, name, role, min(root.users), root, root))
    return calls


def _is_table(parameter: fx.Node) -> bool:
    """Whether a parameter that no layer uses, such as one of positions, could be quantized."""
    is_float = parameter.meta["val"].is_floating_point()
    return is_float and _is_matrix(parameter) and not writers_of(parameter)


def _root(operand: fx.Node, role: Role) -> fx.Node:
    while is_view(operand) or (role.is_general and op_name(operand) in PICKS):
        operand = operand.all_input_nodes[0]
    return operand


def _is_matrix(node: fx.Node) -> bool:
    return sum(size > 1 for size in example_shape(node)) > 1


def is_view(node: fx.Node) -> bool:
    """Whether the node passes on its first input's values as they are, or some of them."""
    if op_name(node) not in ("to", "type_as"):
        return op_name(node) in VIEWS
    return bool(node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype)


def find_sites(
    trace: Trace, state: Mapping[str, Tensor], aliases: Mapping[str, str], frozen: Collection[str]
) -> dict[str, Site]:
    """Each weight that can be quantized, by layer. `frozen` names the possible fixed tables."""
    sizes = {name: t.numel() for name, t in state.items() if isinstance(t, nn.Parameter)}
    calls = find_calls(trace, sizes)
    from_input = reachable(trace.input_nodes, value_users)
    products = [call for call in calls if call.role.kind not in OPTIONAL_KINDS]
    # Word vectors are often frozen, and always learned.
    words = {c.parameter for c in products if c.role.kind == "embedding" and c.node in from_input}
    fixed = fixed_tables(products, state, set(frozen) - words)
    layers = {call.node for call in products if call.parameter not in fixed}
    after_layer = reachable([user for n in layers for user in value_users(n)], value_users)
    before_layer = reachable([s for n in layers for s in n.all_input_nodes], _value_sources)
    by_site: dict[str, list[Call]] = {}
    for call in calls:
        by_site.setdefault(call.site, []).append(call)
    sites = {}
    for name, uses in by_site.items():
        # A table tied to the output head follows the embedding rule.
        main = min(uses, key=lambda c: (c.role.kind != "embedding", c.role.kind == "elementwise"))
        shape = example_shape(main.root)
        if not all(_computes_the_same(use.root, main.root) for use in uses):
            continue
        parameter_names = [alias for alias, first in aliases.items() if first == main.parameter]
        stack = list(main.node.meta.get("nn_module_stack", {}).values())
        computed, is_fixed = main.root.op != "placeholder", main.parameter in fixed
        sites[name] = Site(
            name,
            main.parameter,
            tuple(dict.fromkeys([*map(layer_name, parameter_names), *parameter_names])),
            main.role.kind,
            shape,
            _channel_axis(main),
            computed=computed,
            is_first=any(_reads_input(c) and c.node not in after_layer for c in uses),
            is_last=any(use.node not in before_layer for use in uses),
            is_positional=main.role.kind == "embedding"
            and arguments(main.node)["indices"] not in from_input,
            is_shortcut=all(_is_shortcut(use, layers) for use in uses),
            input_layouts={c.name: found for c in uses if (found := _input_layout(c))},
            owner_class=str(stack[-1][1]) if stack else "",
            is_fixed=is_fixed,
            fits_int8=is_fixed and not computed and exact_step(state[main.parameter]) is not None,
        )
    return sites


def _computes_the_same(left: Any, right: Any) -> bool:
    """Whether both come from the same steps, as a weight under weight_norm does at each call."""
    if isinstance(left, fx.Node) and isinstance(right, fx.Node) and left is not right:
        return left.target == right.target and _computes_the_same(
            (*left.args, *left.kwargs.values()), (*right.args, *right.kwargs.values())
        )
    if isinstance(left, tuple | list) and isinstance(right, tuple | list):
        return len(left) == len(right) and all(map(_computes_the_same, left, right))
    return bool(left == right)


def _value_sources(node: fx.Node) -> list[fx.Node]:
    return [] if op_name(node) == "sym_size" else node.all_input_nodes


def _reads_input(call: Call) -> bool:
    """Whether the weight meets the layer's input. Of a recurrent layer's, only the lowest does."""
    if call.role.kind != "recurrent":
        return True
    return call.operand is next(weight_operands(call.node))[1] or "ih_l0" in call.site


def _is_shortcut(call: Call, layers: set[fx.Node]) -> bool:
    """Whether the result is added, with no layer between, to a longer branch from its input."""
    if set(example_shape(call.operand)[2:]) != {1}:
        return False

    def towards_sum(node: fx.Node) -> list[fx.Node]:
        return [] if op_name(node) == "add" else [u for u in value_users(node) if u not in layers]

    sums = {node for node in reachable([call.node], towards_sum) if op_name(node) == "add"}
    source = call.node.all_input_nodes[0]
    # Some networks pool before the projection.
    source = source.all_input_nodes[0] if "pool" in op_name(source) else source
    siblings = [user for user in source.users if user in layers and user is not call.node]
    deeper = (reachable(siblings, value_users) & layers) - set(siblings)
    return any(node < end for end in sums for node in deeper)


def _channel_axis(call: Call) -> int | None:
    """The root's axis that becomes the operand's output channels; views keep its stride."""
    root, operand = call.root.meta["val"], call.operand.meta["val"]
    if root.ndim < 2 or call.role.kind == "elementwise":
        return None
    if call.root is call.operand:
        return call.role.channel_axis
    if call.role.is_general:
        size = example_shape(call.operand)[call.role.channel_axis]
        strides = [(root.size(a) == size, root.stride(a), a) for a in range(root.ndim)]
        wanted = operand.stride(call.role.channel_axis)
        return max((fits, str(stride) == str(wanted), a) for fits, stride, a in strides)[2]
    stride = operand.stride(call.role.channel_axis)
    return next((a for a in range(root.ndim) if root.stride(a) == stride and root.size(a) > 1), 0)


def _input_layout(call: Call) -> InputLayout | None:
    if call.role.input is None or call.role.kind == "embedding":
        return None
    shape = example_shape(arguments(call.node)[call.role.input])
    if call.role.kind == "linear":
        return InputLayout(shape[-1], -1)
    return InputLayout(shape[1], 1) if len(shape) == len(example_shape(call.operand)) else None
