"""Run a model's graph one node at a time, to look at values or replace them on the way."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from quantize_tool.capture.cleanup import CONTEXT
from quantize_tool.capture.node_settings import call_node
from quantize_tool.capture.nodes import ancestors, in_place_updates, reachable
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.site_finding import is_view
from quantize_tool.graph.model import QuantizedModel, graph_of, state_of
from quantize_tool.graph.quantizer_nodes import quantize_weight
from quantize_tool.support.products import FASTER


def _views_of(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if is_view(user) and user.args[0] is node]


class Walk:
    """One run of a graph. It yields each node before it runs; `values[node] = ...` stands in.

    Quantized weights are computed when a layer asks, so a change to the quantizer is seen at once.
    """

    def __init__(self, model: QuantizedModel, feed: Feed) -> None:
        trace = graph_of(model).trace
        self._module = trace.module
        self._nodes = list(trace.module.graph.nodes)
        operands = trace.operands(state_of(model), feed, model.quantization)
        self._device = operands[CONTEXT.index("device")]
        self.values: dict[fx.Node, Any] = dict(zip(self._nodes, operands, strict=False))
        self.outputs: list[Tensor] = []
        quantizers = [node for node in self._nodes if node.target is quantize_weight]
        self.lazy = reachable(quantizers, _views_of)

    def value(self, argument: Any) -> Any:
        """The value of an argument: computed now, unless the walk holds it."""
        return fx.node.map_arg(
            argument, lambda node: self.values[node] if node in self.values else self._run(node)
        )

    def result(self, node: fx.Node) -> Any:
        """Run the node that was just yielded, and keep its value."""
        if node not in self.values:
            self.values[node] = self._run(node)
        return self.values[node]

    def _run(self, node: fx.Node) -> Any:
        if isinstance(node.target, str):
            return self._module.get_submodule(node.target)
        args, kwargs = self.value(node.args), self.value(node.kwargs)
        return call_node(node, args, kwargs, self._device, FASTER.get(node.target))

    def __iter__(self) -> Iterator[fx.Node]:
        held = {source for node in self.lazy for source in node.all_input_nodes}
        last_user = {source: node for node in self._nodes for source in node.all_input_nodes}
        for node in self._nodes[:-1]:
            if node.op == "placeholder" or node in self.lazy:
                continue
            yield node
            self.result(node)
            for source in node.all_input_nodes:
                if last_user[source] is node and source.op != "placeholder" and source not in held:
                    self.values.pop(source, None)
        self.outputs = list(self.value(self._nodes[-1].args[0]))


def weight_sources(model: QuantizedModel, names: Collection[str]) -> set[str]:
    """The tensors that these sites' weights are, or are computed from."""
    graph = model.quantization.eval_graph
    sources = ancestors([call.root for call in graph.calls if call.site in names])
    return {name for node, name in graph.trace.state_nodes.items() if node in sources}


def latent_weights(model: QuantizedModel) -> Iterator[tuple[str, Tensor]]:
    """Each quantized site's float weight in eval mode, as rows."""
    return float_rows(model, model.quantization.quantized_sites)


@torch.no_grad()
def float_rows(model: QuantizedModel, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """The float weight of each of these sites in eval mode, as rows."""
    quantization = model.quantization
    was_training, model.training = model.training, False
    walk = Walk(model, {})
    model.training = was_training
    roots = {call.site: call.root for call in quantization.eval_graph.calls}
    for name in names:
        for step in sorted(in_place_updates(roots[name])):
            walk.result(step)
        yield name, quantization.sites[name].as_rows(walk.value(roots[name]).detach())
