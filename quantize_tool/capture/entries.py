"""Capture another way into a model: some of its layers, or all of them with a cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from quantize_tool.capture.adapting import adapted_copy
from quantize_tool.capture.backends import exact_float32
from quantize_tool.capture.capture import Capture
from quantize_tool.capture.interface import InputSpec, ModelInterface
from quantize_tool.capture.modes import Mode
from quantize_tool.capture.nodes import (
    ancestors,
    arguments,
    mutates,
    op_name,
    set_argument,
    tensor_of,
    writers_of,
)
from quantize_tool.capture.probing import ModelProbe
from quantize_tool.capture.randomness import remove_randomness
from quantize_tool.capture.refusals import explain_failure
from quantize_tool.capture.signature import Bound, CallSignature, Feed
from quantize_tool.capture.site_finding import find_sites
from quantize_tool.capture.structure import take_tensors
from quantize_tool.capture.tracing import FreeAxes, Trace, export_program, trace_of
from quantize_tool.support.seeding import forked_generators

#: Calls the model on a feed, and names what it gives.
Entry = Callable[[Any, Feed], dict[str, Tensor]]


class _Entered(nn.Module):
    """Has the model's tensors under the model's own names, and another `forward`."""

    def __init__(self, model: nn.Module, entry: Entry) -> None:
        super().__init__()
        vars(self).update(
            {name: vars(model)[name] for name in ("_modules", "_parameters", "_buffers")},
            enter=lambda feed: entry(model, feed),
        )

    def forward(self, **feed: Tensor) -> Any:
        return vars(self)["enter"](feed)


@torch.inference_mode(False)
def capture_entry(
    model: nn.Module, entry: Entry, example: Feed, free: FreeAxes
) -> tuple[Capture, dict[str, Tensor]]:
    """The eval graph of `entry`, whose inputs and outputs all have their batch first.

    Its sizes depend on one another, as a mask's on a cache's, so they cannot be probed one at a
    time as `capture` does. The caller names the free ones, and has to check the graph.
    """
    entered = _Entered(adapted_copy(model, [])[0].eval(), entry)
    probe = ModelProbe(entered, CallSignature(entered, Bound(example)))
    with forked_generators(), exact_float32(torch.device("cpu")), probe.restoring_attributes():
        try:
            template, outputs = take_tensors(probe.result(example), "output")
            program = export_program(entered, probe.signature, example, free, ())
        except Exception as error:
            raise explain_failure(error) from error
    trace = trace_of(program, probe.aliases, probe.state)
    trace = _without_unread(trace)
    _add_masks_to_scores(trace.module)
    remove_randomness(trace)
    mode = Mode(trace, template, tuple(outputs))
    interface = ModelInterface(
        probe.signature,
        tuple(InputSpec.of(name, x, free[name]) for name, x in example.items()),
        mode.output_names,
        dict.fromkeys(example, 0),
        dict.fromkeys(outputs, 0),
        (),
        (),
    )
    state = {name: probe.state[name] for name in trace.state_names}
    sites = find_sites(trace, state, probe.aliases, ())
    captured = Capture(interface, mode, mode, sites, {}, frozenset(), (), (), {}, True, None)
    return captured, state


def _without_unread(trace: Trace) -> Trace:
    """Remove what no output depends on. FX itself keeps every step that works in place."""
    module, tensors = trace.module, trace.state_nodes
    read = ancestors([module.graph.output_node()])
    pending = {node for node in module.graph.nodes if mutates(node)} - read
    while pending and (more := pending & {writer for node in read for writer in writers_of(node)}):
        read |= ancestors(more)
        pending -= read
    for node in reversed(module.graph.nodes):
        if node not in read and (node.op != "placeholder" or node in tensors):
            module.graph.erase_node(node)
    module.recompile()
    return Trace(module, tuple(name for node, name in tensors.items() if node in read))


def _add_masks_to_scores(module: fx.GraphModule) -> None:
    """Write attention's masks as the lowest float, so that no runtime meets a NaN.

    Padding on the left attends to nothing. With this mask it gets the mean of all values, in
    PyTorch as in the file.
    """
    graph, added = module.graph, {}
    for node in [node for node in graph.nodes if op_name(node) == "scaled_dot_product_attention"]:
        mask = arguments(node)["attn_mask"]
        if (example := tensor_of(mask)) is not None and example.dtype == torch.bool:
            if mask not in added:
                with graph.inserting_before(node):
                    operands = mask, 0.0, torch.finfo(torch.float32).min
                    added[mask] = graph.call_function(torch.ops.aten.where.Scalar, operands)
                added[mask].meta["val"] = example.float()
            set_argument(node, "attn_mask", added[mask])
    module.recompile()
