"""An eval graph must draw no random numbers, or no file could be validated against it."""

import torch
from torch import fx

from quantize_tool.capture.nodes import arguments, op_name, set_argument, source_line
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


def _may_be_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
