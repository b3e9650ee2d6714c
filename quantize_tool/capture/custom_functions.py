"""The user's `autograd.Function`s. Capture keeps their forward and drops their backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import reachable, source_frames
from quantize_tool.capture.probing import ModelProbe
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.structure import tensors_in
from quantize_tool.capture.tracing import Trace


def used_by(probe: ModelProbe, feed: Feed) -> list[type]:
    """The Function classes that take part in computing the model's outputs."""
    # Nothing is kept for a backward pass: only the shape of the autograd graph matters.
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    with torch.enable_grad(), probe.restoring(), forgetting:
        ends = [tensor.grad_fn for tensor in tensors_in(probe.call(feed))]
    steps = reachable(ends, lambda step: (s for s, _ in step.next_functions) if step else ())
    classes = {vars(type(step)).get("_forward_cls") for step in steps}
    return sorted((found for found in classes if found), key=lambda found: found.__name__)


def is_inside(node: fx.Node, functions: Sequence[Any]) -> bool:
    codes = [getattr(function.forward, "__code__", None) for function in functions]
    lines = {(c.co_filename, line) for c in codes if c for _, _, line in c.co_lines()}
    return any(frame in lines for frame in source_frames(node))


def lost_rules(probe: ModelProbe, trace: Trace, feed: Feed, functions: Sequence[type]) -> list[str]:
    """Notes that name the parameters whose gradient in the graph differs from the model's."""
    if not functions:
        return []
    parameters = {name: tensor for name, tensor in probe.state.items() if tensor.requires_grad}

    def gradients_of(results: Sequence[Tensor]) -> list[Tensor]:
        torch.manual_seed(1)
        terms = [(out * torch.randn_like(out)).sum() for out in results if out.requires_grad]
        if not terms:
            return [torch.zeros_like(parameter) for parameter in parameters.values()]
        total = torch.stack(terms).sum()
        return list(torch.autograd.grad(total, list(parameters.values()), materialize_grads=True))

    names = ", ".join(function.__name__ for function in functions)
    try:
        with torch.enable_grad(), probe.restoring():
            expected = gradients_of(tensors_in(probe.call(feed)))
    except Exception:
        return [f"The backward of {names} fails, so its forward is differentiated instead."]
    with torch.enable_grad(), probe.restoring():
        found = gradients_of(probe.call_trace(trace, feed))
    differing = [
        name
        for name, left, right in zip(parameters, expected, found, strict=True)
        if (left - right).norm() > 1e-3 * left.norm() + 1e-7
    ]
    if not differing:
        return []
    return [
        f"Capture drops the backward of {names}, and the gradients of {', '.join(differing[:5])}"
        f"{' and others' * (len(differing) > 5)} now differ. To keep your own rule, write it as "
        "value.detach() + (surrogate - surrogate.detach())."
    ]
