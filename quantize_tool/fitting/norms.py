"""Bring BatchNorm's running statistics in line with the quantized layers before it."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from quantize_tool.capture.nodes import arguments
from quantize_tool.capture.signature import Feed
from quantize_tool.fitting.lockstep import Lockstep
from quantize_tool.graph.architecture import tracked_norms
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.walk import Walk


class Moments:
    """The mean and variance of each channel over several batches."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.variance = torch.zeros(())

    def add(self, batch: Tensor, axis: int) -> None:
        if not batch.numel():
            return
        rows = batch.movedim(axis, -1).reshape(-1, batch.shape[axis]).float()
        mean = rows.mean(0)
        variance = (rows - mean).square_().mean(0)
        self.count += len(rows)
        share, shift = len(rows) / self.count, mean - self.mean
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * variance


def correct_norm(walks: Lockstep, node: fx.Node) -> None:
    """Make a BatchNorm's output match the float one in mean and variance.

    Unlike a fresh estimate, this holds even if the batches are few or unlike the training data.
    """
    named, twin = arguments(node), arguments(walks.twin(node))
    found, expected = Moments(), Moments()
    for student, teacher in walks.paused_before(node):
        found.add(student.value(named["input"]), 1)
        expected.add(teacher.value(twin["input"]), 1)
    if not (found.count and expected.count):
        return
    keys, eps = ("running_mean", "running_var"), named["eps"]
    mean, variance = (walks.student.state(named[key]) for key in keys)
    float_mean, float_variance = (walks.teacher.state(twin[key]) for key in keys)
    ratio = ((found.variance + eps) / (expected.variance + eps)).sqrt()
    mean.copy_(found.mean - (expected.mean - float_mean) * ratio)
    variance.copy_(((float_variance + eps) * ratio**2 - eps).clamp(min=0))


@torch.no_grad()
def reestimate_norms(model: QuantizedModel, feeds: Iterable[Feed]) -> None:
    """Measure the statistics of unfrozen BatchNorm layers anew, on the eval graph: no dropout."""
    model.train()
    updated = {
        arguments(node)["running_mean"].name
        for node in tracked_norms(model)
        if arguments(node)["training"]
    }
    model.eval()
    norms = {
        node for node in tracked_norms(model) if arguments(node)["running_mean"].name in updated
    }
    found: dict[str, tuple[Moments, Tensor, Tensor]] = {}
    for feed in feeds if norms else ():
        walk = Walk(model, feed)
        for node in filter(norms.__contains__, walk):
            named = walk.value(arguments(node))
            x, statistics = named["input"], (named["running_mean"], named["running_var"])
            name = arguments(node)["running_mean"].name
            found.setdefault(name, (Moments(), *statistics))[0].add(x, 1)
            if x.numel() > x.shape[1]:
                walk.values[node] = F.batch_norm(
                    x, None, None, named["weight"], named["bias"], True, 0, named["eps"]
                )
    for moments, mean, variance in found.values():
        mean.copy_(moments.mean)
        variance.copy_(moments.variance)
