"""Find the sum that a layer's output goes into, and the shortcut that it is added to."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import (
    ancestors,
    arguments,
    mutates,
    op_name,
    reachable,
    tensor_of,
    value_users,
)
from quantize_tool.capture.tracing import Trace
from quantize_tool.graph.quantizer_nodes import quantize_input, whole_sum
from quantize_tool.graph.walk import Walk

#: Steps that scale, shift or move each value on its own, in eval mode.
_AFFINE = {"batch_norm", "dropout", "feature_dropout", "mul", "view", "reshape", "permute"}
_AFFINE |= {"transpose", "contiguous", "flatten", "unflatten", "clone", "alias"}
#: A channel whose gain is far below the others' would need huge weights to correct anything.
_LEAST_GAIN = 0.1


@dataclass(frozen=True)
class Residual:
    """The sum `chain(layer) + shortcut`."""

    layer: fx.Node
    chain: tuple[fx.Node, ...]
    shortcut: fx.Node

    def pull_back(self, walk: Walk, output: Tensor, gap: Tensor) -> Tensor:
        """The change in the layer's output that would change the sum by `gap`."""
        if not self.chain:
            return gap
        kept, walk.values = walk.values, dict(walk.values)
        with torch.enable_grad():
            start = output.detach().requires_grad_()
            walk.values[self.layer] = start.clone() if any(map(mutates, self.chain)) else start
            end = walk.value(self.chain[-1])
        walk.values = kept
        gain, pulled = (
            torch.autograd.grad(end, start, x, retain_graph=True)[0]
            for x in (torch.ones_like(gap), gap)
        )
        power = gain.square_()
        return pulled.div_(power.add_(_LEAST_GAIN**2 * power.mean() + 1e-30))


def find_residual(layer: fx.Node, trace: Trace) -> Residual | None:
    varying = reachable(trace.input_nodes, value_users)
    chain: list[fx.Node] = []
    last = layer
    while len(users := value_users(last)) == 1:
        (step,) = users
        others = [node for node in step.all_input_nodes if node is not last and node in varying]
        if op_name(step) == "add" and len(others) == 1 and arguments(step).get("alpha") == 1:
            shapes = {str(getattr(tensor_of(n), "shape", None)) for n in (last, step, others[0])}
            return Residual(layer, tuple(chain), others[0]) if len(shapes) == 1 else None
        is_fixed = not any(arguments(step).get(key) for key in ("training", "train"))
        is_affine = op_name(step) in _AFFINE or step.target in (quantize_input, whole_sum)
        if not is_affine or others or not is_fixed:
            return None
        chain.append(last := step)
    return None


def shortcuts_first(trace: Trace, layers: Collection[fx.Node]) -> list[fx.Node]:
    """The graph's steps, with a shortcut that is computed late moved before the main branch's end.

    The branch then knows the shortcut's error, and is far better able to make up for it.
    """
    order = [node for node in trace.module.graph.nodes if node.op != "placeholder"]
    moved: set[fx.Node] = set()
    for layer in (node for node in list(order) if node in layers):
        residual = find_residual(layer, trace)
        if residual is None or layer in moved:
            continue
        place = order.index(layer)
        needed = ancestors([residual.shortcut])
        late = [node for node in order[place:] if node in needed]
        if not late or layer in needed:
            continue
        passed = set(order[place : order.index(late[-1])]) - needed
        # Steps that work in place must not change places with others that share their memory.
        writes_outside = any(mutates(node) and node.args[0] not in late for node in late)
        is_own = all(not mutates(node) or node in residual.chain for node in passed)
        if is_own and not writes_outside and sum(node in layers for node in late) <= 1:
            moved.update(late)
            order[place:] = [*late, *(node for node in order[place:] if node not in needed)]
    return order
