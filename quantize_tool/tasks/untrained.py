"""Recognise an output whose last layer was never trained, as its weights are still as drawn."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import bias_argument, reachable
from quantize_tool.graph.model import QuantizedModel, state_of

#: Fewer weights could look untrained by chance.
_FEWEST_WEIGHTS = 64
#: The deviation with which Hugging Face and timm draw a layer's weights.
_USUAL_DEVIATION = 0.02


def untrained_outputs(model: QuantizedModel, outputs: Mapping[str, fx.Node]) -> set[str]:
    """The outputs that come from untrained layers, in a model whose other outputs were trained."""
    if len(outputs) < 2:
        return set()
    quantization, state = model.quantization, state_of(model)
    trace, sites = quantization.eval_graph.trace, quantization.sites
    tensors = {n.name: state[name] for n, name in trace.state_nodes.items()}
    layers = {
        call.node.name: call for call in quantization.eval_graph.calls if call.role.kind != "table"
    }

    def weights_before(output: fx.Node) -> list[tuple[Tensor, Tensor | None]]:
        """The weight rows and the bias of each of the output's last layers."""
        nearest = reachable([output], lambda n: () if n.name in layers else n.all_input_nodes)
        calls = [layers[node.name] for node in nearest if node.name in layers]
        found = [
            (sites[call.site], getattr(bias_argument(call.node), "name", "")) for call in calls
        ]
        if any(site.computed or site.kind == "embedding" for site, _ in found):
            return []
        return [(site.as_rows(state[site.parameter]).detach(), tensors.get(b)) for site, b in found]

    last = {name: weights_before(node) for name, node in outputs.items()}
    if all(_may_be_as_drawn(*layer) for found in last.values() for layer in found):
        return set()
    return {n for n, found in last.items() if found and all(_is_as_drawn(*x) for x in found)}


def _edge(rows: Tensor) -> float:
    """The end of the range from which PyTorch draws a layer's weights, as it rounds it."""
    return float(torch.tensor(1 / math.sqrt(rows.shape[1]), dtype=torch.float32))


def _may_be_as_drawn(rows: Tensor, bias: Tensor | None) -> bool:
    return bool(rows.abs().max() <= _edge(rows)) or (bias is not None and not bias.any())


def _is_as_drawn(rows: Tensor, bias: Tensor | None) -> bool:
    """Whether the weights are provably as drawn. Fine-tuning may move a head's by very little.

    Any step moves a bias from 0, and a weight off the grid on which uniform numbers are drawn.
    """
    rows, edge = rows.cpu().double(), _edge(rows)
    if bias is not None and not bias.any():
        gap = abs(float(rows.square().mean().sqrt()) / _USUAL_DEVIATION - 1)
        return rows.numel() >= _FEWEST_WEIGHTS and gap < 3 / math.sqrt(rows.numel()) + 0.01
    # Only near 0 is float32 finer than that grid. Pruned weights lie on every grid.
    steps = rows[(rows.abs() < edge / 8) & (rows != 0)] / (edge * 2**-23)
    is_on_grid = len(steps) >= _FEWEST_WEIGHTS / 8 and (steps - steps.round()).abs().max() < 0.1
    # Weights that were saved in half precision may lie on it too, but never at odd steps.
    return bool(is_on_grid) and _may_be_as_drawn(rows, None) and bool((steps.round() % 2).any())
