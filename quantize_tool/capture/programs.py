"""Make the module of an exported program behave like an ordinary one."""

import operator
import sys
from typing import Any

from torch import fx, nn

from quantize_tool.capture.nodes import arguments, op_name, set_argument, tensor_of
from quantize_tool.capture.randomness import SWITCHES


def is_program(model: nn.Module) -> bool:
    return isinstance(model, fx.GraphModule) and hasattr(model, "range_constraints")


def saved_ranges(program: Any) -> list[list[tuple[int, int | None]]]:
    """For each axis of each tensor input, the lowest and highest size that it was exported for."""

    def span(size: Any) -> tuple[int, int | None]:
        if isinstance(size, int):
            return size, size
        found = program.range_constraints.get(size.node.expr)
        if found is None:
            return 1, None
        # Export takes 2 for the lowest of any size.
        lowest = int(found.lower) if found.lower > 2 else 1
        return lowest, int(found.upper) if found.upper < sys.maxsize - 1 else None

    inputs = map(tensor_of, program.graph.find_nodes(op="placeholder"))
    return [list(map(span, x.shape)) for x in inputs if x is not None]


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
