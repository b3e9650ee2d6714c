"""Let a block's shortcut carry the 8-bit levels that its first convolution reads.

The block's input then exists only as bytes, where floats would take five times the memory traffic.
"""

from collections.abc import Container, Mapping

from torch import fx

from quantize_tool.capture.nodes import op_name, reachable, tensor_of, value_users, writers_of
from quantize_tool.graph.byte_roundings import FOLDED
from quantize_tool.schemes.activations import InputQuantizer, Int8Input, RangeQuantizer


def round_shortcuts(
    quantizers: Mapping[fx.Node, InputQuantizer], allowed: Container[str] | None
) -> frozenset[str]:
    """Route shortcuts through input quantizers, and return the calls whose quantizer they share.

    `quantizers` is by the node that applies each. `allowed` is what the eval graph gave: a train
    graph follows it, although it has further steps such as stochastic depth.
    """
    calls = set()
    for levels, quantizer in quantizers.items():
        call, x = str(levels.args[1]), levels.all_input_nodes[-1]
        if not isinstance(quantizer, Int8Input) or not _is_image(x) or quantizer.layout.axis != 1:
            continue
        sums = [user for user in x.users if op_name(user) == "add" and user > levels]
        if not sums or any(writer > levels for writer in writers_of(x)):
            continue
        block = reachable([levels], value_users)
        for add in sums:
            branch = next((node for node in add.all_input_nodes if node in block), None)
            if branch is None or add.kwargs or _shape(branch) != _shape(x):
                continue
            if call in allowed if allowed is not None else _is_fused(branch, levels, quantizers):
                add.replace_input_with(x, levels)
                calls.add(call)
    return frozenset(calls)


def _shape(node: fx.Node) -> str:
    return str(getattr(tensor_of(node), "shape", None))


def _is_image(node: fx.Node) -> bool:
    return getattr(tensor_of(node), "ndim", 0) == 4


def _is_fused(
    branch: fx.Node, levels: fx.Node, quantizers: Mapping[fx.Node, InputQuantizer]
) -> bool:
    """Whether a later convolution in integers makes the sum. Any other needs floats anyway."""
    while op_name(branch) in FOLDED and len(branch.users) == 1:
        branch = branch.all_input_nodes[0]
    if op_name(branch) != "conv2d" or len(branch.users) != 1:
        return False
    x = branch.all_input_nodes[0]
    return x is not levels and isinstance(quantizers.get(x), RangeQuantizer)
