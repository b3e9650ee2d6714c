"""Make an exported graph independent of the device and grad mode that it was captured in."""

import operator
import sys
from typing import Any

import torch
from torch import fx

from quantize_tool.capture.node_settings import NO_AUTOCAST
from quantize_tool.capture.nodes import arguments, mutates, op_name, set_argument, tensor_of

aten = torch.ops.aten
#: The placeholders that come before a graph's state and inputs.
CONTEXT = ("quantization", "device", "dtype")
#: Marks a `detach` that stands for a `no_grad` block.
FROM_NO_GRAD = "from_no_grad"
_ASSERTIONS = {"_assert_tensor_metadata", "_assert_scalar", "_assert_async"}


def clean(module: fx.GraphModule) -> None:
    graph = module.graph
    for node in graph.nodes:
        # Having split the graph into blocks, export forgets who else reads an output.
        for source in node.all_input_nodes:
            source.users.setdefault(node)
    while region := next(filter(_is_plain_region, graph.nodes), None):
        _inline_region(module, region)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in [node for node in part.graph.nodes if op_name(node) in _ASSERTIONS]:
                part.graph.erase_node(node)
            part.recompile()
    with graph.inserting_before(next(iter(graph.nodes))):
        _, device, dtype = (graph.placeholder(f"qt_{name}") for name in CONTEXT)

    def unbaked(argument: Any) -> Any:
        if isinstance(argument, torch.device):
            return device
        return dtype if argument is torch.float32 else argument

    for node in graph.nodes:
        if node.target is aten.view.default:
            # Tracing drops a `contiguous()` that had nothing to do, but layouts vary by device.
            node.target = aten.reshape.default
        node.args = tuple(map(unbaked, node.args))
        node.kwargs = {name: unbaked(value) for name, value in node.kwargs.items()}
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        _spell_out_clamp(node)
    graph.eliminate_dead_code()
    module.recompile()


def _spell_out_clamp(node: fx.Node) -> None:
    """Clamp a slice's bounds to a free axis, or ONNX export would settle whether `x[:30]` cuts."""
    named = arguments(node)
    source, axis, start, end = node.args[0], named["dim"], named["start"], named["end"]
    if (x := tensor_of(source)) is None or not isinstance(x.shape[axis], torch.SymInt):
        return
    if not x.shape[axis].node.expr.free_symbols:
        return
    call = node.graph.call_function
    with node.graph.inserting_before(node):
        size = call(aten.sym_size.int, (source, axis))
        # Export takes every free size to be 2 at least.
        if isinstance(end, int) and 2 < end < sys.maxsize:
            set_argument(node, "end", call(torch.sym_min, (size, end)))
        if isinstance(start, int) and start < -2:
            rest = call(operator.add, (size, start))
            set_argument(node, "start", call(torch.sym_max, (rest, 0)))


def _is_plain_region(node: fx.Node) -> bool:
    """A block that sets the grad mode, or that switches autocast off."""
    is_exact = op_name(node) == "wrap_with_autocast" and not node.args[2]
    return is_exact or op_name(node) == "wrap_with_set_grad_enabled"


def _inline_region(module: fx.GraphModule, region: fx.Node) -> None:
    """Lay a block flat, so that its layers are found.

    Detached inputs stand for `no_grad`, and a mark on each node for autocast being off.
    """
    graph = module.graph
    is_autocast = op_name(region) == "wrap_with_autocast"
    enabled = is_autocast or region.args[0]
    body_name, *operands = region.args[4 if is_autocast else 1 :]
    assert isinstance(body_name, fx.Node)
    body = module.get_submodule(str(body_name.target))
    assert isinstance(body, fx.GraphModule)

    def enter(operand: Any) -> Any:
        if enabled or tensor_of(operand) is None:
            return operand
        detached = graph.call_function(aten.detach.default, (operand,))
        detached.meta |= {"val": operand.meta["val"], FROM_NO_GRAD: True}
        return detached

    def leave(result: Any) -> Any:
        """A tensor that the block changed in place goes on as itself, gradient and all."""
        source = result
        while isinstance(source, fx.Node) and source not in entered and mutates(source):
            source = source.args[0]
        return entered.get(source, result)

    with graph.inserting_before(region):
        placeholders = body.graph.find_nodes(op="placeholder")
        copies = dict(zip(placeholders, map(enter, operands), strict=True))
        entered = {copies[p]: operand for p, operand in zip(placeholders, operands, strict=True)}
        results: Any = graph.graph_copy(body.graph, copies)
    for original, copied in copies.items():
        if original.op == "call_function" and (is_autocast or NO_AUTOCAST in region.meta):
            copied.meta[NO_AUTOCAST] = True
        if original.op == "get_attr":
            copied.target = f"{body_name.target}.{original.target}"
    for user in list(region.users):
        user.replace_all_uses_with(leave(results[user.args[1]]))
        graph.erase_node(user)
    graph.erase_node(region)
