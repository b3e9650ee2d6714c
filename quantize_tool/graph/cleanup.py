"""Make an exported graph independent of the device and grad mode that it was captured in."""

from typing import Any

import torch
from torch import fx

from quantize_tool.graph.nodes import op_name, tensor_of

aten = torch.ops.aten
#: The placeholders that come before a graph's state and inputs.
CONTEXT = ("quantization", "device", "dtype")
_ASSERTIONS = {"_assert_tensor_metadata", "_assert_scalar", "_assert_async"}


def clean(module: fx.GraphModule) -> None:
    graph = module.graph
    while regions := [n for n in graph.nodes if op_name(n) == "wrap_with_set_grad_enabled"]:
        _inline_grad_region(module, regions[0])
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in [node for node in part.graph.nodes if op_name(node) in _ASSERTIONS]:
                part.graph.erase_node(node)
            part.recompile()
    with graph.inserting_before(next(iter(graph.nodes))):
        _, device, dtype = (graph.placeholder(f"qt_{name}") for name in CONTEXT)
    for node in graph.nodes:
        is_factory = all(tensor_of(source) is None for source in node.all_input_nodes)
        if is_factory and node.kwargs.get("dtype") == torch.float32:
            node.update_kwarg("dtype", dtype)
        node.args = tuple(device if isinstance(arg, torch.device) else arg for arg in node.args)
        if isinstance(node.kwargs.get("device"), torch.device):
            node.update_kwarg("device", device)
    graph.eliminate_dead_code()
    module.recompile()


def _inline_grad_region(module: fx.GraphModule, region: fx.Node) -> None:
    """Lay a `no_grad` block flat, so that its layers are found. Detached inputs keep its effect."""
    graph = module.graph
    enabled, body_name, *operands = region.args
    assert isinstance(body_name, fx.Node)
    body = module.get_submodule(str(body_name.target))
    assert isinstance(body, fx.GraphModule)

    def enter(operand: Any) -> Any:
        if enabled or tensor_of(operand) is None:
            return operand
        detached = graph.call_function(aten.detach.default, (operand,))
        detached.meta["val"] = operand.meta["val"]
        return detached

    with graph.inserting_before(region):
        placeholders = body.graph.find_nodes(op="placeholder")
        copies = dict(zip(placeholders, map(enter, operands), strict=True))
        results: Any = graph.graph_copy(body.graph, copies)
    for original, copied in copies.items():
        if original.op == "get_attr":
            copied.target = f"{body_name.target}.{original.target}"
    for user in list(region.users):
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(region)
