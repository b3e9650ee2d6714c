"""Make the module of an exported program behave like an ordinary one."""

import operator

from torch import fx, nn

from quantize_tool.capture.nodes import arguments, op_name, set_argument
from quantize_tool.capture.randomness import SWITCHES


def is_program(model: nn.Module) -> bool:
    return isinstance(model, fx.GraphModule) and hasattr(model, "range_constraints")


def free_program(module: fx.GraphModule) -> None:
    """Drop the checks of input sizes, and let eval mode switch off what the program has on."""
    for name in ("train", "eval"):
        vars(module).pop(name, None)
    module._forward_pre_hooks.clear()
    module._forward_hooks.clear()
    graph = module.graph
    for node in list(graph.nodes):
        counts_batches = op_name(node) == "add" and str(node.args[0]).endswith("batches_tracked")
        if node.target == "_guards_fn" or (counts_batches and not node.users):
            graph.erase_node(node)
        else:
            _follow_mode(node)
    module.recompile()


def _follow_mode(node: fx.Node) -> None:
    named = arguments(node)
    if op_name(node) == "batch_norm" and named["running_mean"] is None:
        return
    for name in SWITCHES:
        if not named.get(name):
            continue
        with node.graph.inserting_before(node):
            value = node.graph.create_node("get_attr", "training")
            if name == "dropout_p":
                value = node.graph.call_function(operator.mul, (named[name], value))
        set_argument(node, name, value)
