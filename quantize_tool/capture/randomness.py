"""Take random numbers out of an eval graph, as no file could be validated against them."""

from typing import Any

import torch
from torch import fx

from quantize_tool.capture.nodes import (
    arguments,
    copy_module,
    mutates,
    op_name,
    set_argument,
    source_line,
)
from quantize_tool.capture.packed_sequences import RECURRENT
from quantize_tool.capture.tracing import Trace
from quantize_tool.support.errors import InputError

#: Arguments that make an operator deterministic when they are zero or false.
SWITCHES = ("train", "training", "dropout_p")


def remove_randomness(trace: Trace) -> list[str]:
    """Switch off dropout that ignores the mode, as `F.dropout(x)` does, and refuse other noise."""
    notes = []
    for node in filter(_may_be_random, trace.module.graph.nodes):
        named = arguments(node)
        switch = next((name for name in SWITCHES if name in named), None)
        if switch is None:
            raise InputError(
                f"The model draws random numbers in eval mode ({op_name(node)}{source_line(node)})"
                ", so no file can be checked against it. Draw them only if self.training, or "
                "pass them in as an input."
            )
        if named[switch] and named.get("p", 1):
            set_argument(node, switch, type(named[switch])(0))
            notes.append(f"The dropout{source_line(node)} is now off in eval mode and in the file.")
    trace.module.recompile()
    return notes


def allow_recurrent_backward(trace: Trace) -> None:
    """Put recurrent layers in train mode without dropout, as cuDNN differentiates no other."""
    for node in trace.module.graph.nodes:
        if op_name(node) in RECURRENT and not arguments(node)["train"]:
            set_argument(node, "dropout", 0.0)
            set_argument(node, "train", True)
    trace.module.recompile()


def without_regularisers(trace: Trace) -> Trace:
    """A train graph with its noise at the mean, and its norms on their stored statistics."""
    module = copy_module(trace.module)
    for node in module.graph.nodes:
        named, name = arguments(node), op_name(node)
        if name == "bernoulli":
            mean = named["self"] if named.get("p") is None else named["p"]
            node.target, node.args, node.kwargs = _filled, (named["self"], mean, mutates(node)), {}
        elif name == "floor" and (draw := _uniform_addend(node.args[0])):
            # floor(p + uniform) is how many models draw a mask, and its mean is p.
            draw.target, node.target = torch.ops.aten.zeros.default, torch.ops.aten.clone.default
        elif name == "randn_like":
            node.target = torch.ops.aten.zeros_like.default
        elif named.get("running_mean", True) is not None:
            for switch in filter(named.get, (*SWITCHES, "use_input_stats")):
                set_argument(node, switch, type(named[switch])(0))
    module.recompile()
    return Trace(module, trace.state_names)


def _uniform_addend(total: Any) -> fx.Node | None:
    addends = total.all_input_nodes if op_name(total) == "add" else []
    return next((node for node in addends if node.target is torch.ops.aten.rand.default), None)


def _filled(like: torch.Tensor, value: float | torch.Tensor, in_place: bool) -> torch.Tensor:
    return (like if in_place else like.clone()).copy_(torch.as_tensor(value))


def _may_be_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
