"""How far data is from the statistics that a model's first BatchNorm kept of its training rows."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from quantize_tool.capture.nodes import arguments
from quantize_tool.capture.signature import Feed
from quantize_tool.fitting.norms import Moments
from quantize_tool.graph.architecture import tracked_norms
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.walk import Walk

#: A misfit that no change of subject explains: values 20 times too small or too large.
GROSS_MISFIT = 3.0


@dataclass(frozen=True)
class FirstNorm:
    model: QuantizedModel
    node: fx.Node
    mean: Tensor
    variance: Tensor
    #: The share of the statistics that is still their initial value, after a short training.
    leftover: float
    #: Whether the layers counted their batches. If not, the statistics may be made up.
    has_counted: bool

    @classmethod
    def of(cls, model: QuantizedModel, module: nn.Module) -> "FirstNorm | None":
        """None if the model has no such statistics. `module` is the model as it was loaded."""
        if not (nodes := tracked_norms(model)):
            return None
        walk, named = Walk(model, {}), arguments(nodes[0])
        mean, variance = (walk.value(named[key]) for key in ("running_mean", "running_var"))
        leftovers = [
            (1 - (getattr(layer, "momentum", None) or 1)) ** int(count)
            for layer in module.modules()
            if (count := getattr(layer, "num_batches_tracked", None))
        ]
        if bool((variance == 1).all()) or max(leftovers, default=0) > 0.5:
            return None
        return cls(model, nodes[0], mean, variance, max(leftovers, default=0), bool(leftovers))

    @torch.no_grad()
    def misfit(self, feeds: Iterable[Feed]) -> float:
        """For the median channel, its shift in deviations joined with the log of its stretch.

        Rows like those of training give under 0.4, and values twice too large about 0.8.
        """
        found = Moments()
        for feed in feeds:
            walk = Walk(self.model, {name: x.clone() for name, x in feed.items()})
            source = next(arguments(node)["input"] for node in walk if node is self.node)
            found.add(walk.value(source), 1)
        variance = self.leftover + (1 - self.leftover) * found.variance
        floor = 1e-4 * self.variance.median() + 1e-30
        shift = ((1 - self.leftover) * found.mean - self.mean) / (self.variance + floor).sqrt()
        stretch = ((variance + floor) / (self.variance + floor)).log() / 2
        return float(shift.asinh().hypot(stretch).nan_to_num(torch.inf).median())
