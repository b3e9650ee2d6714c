"""The nodes that conversion adds to a graph, and the activations that it looks for."""

from typing import Any

from torch import Tensor, fx

from quantize_tool.capture.node_settings import SAVES_COPIES
from quantize_tool.capture.nodes import arguments, op_name
from quantize_tool.formats.layers import Activation


def quantize_weight(quantization: Any, site: str, weight: Tensor) -> Tensor:
    quantized: Tensor = quantization.quantize_weight(site, weight)
    return quantized


def quantize_input(quantization: Any, call: str, x: Tensor) -> Tensor:
    quantized: Tensor = quantization.input_quantizer(call)(x)
    return quantized


def whole_sum(quantization: Any, call: str, total: Tensor) -> Tensor:
    exact: Tensor = quantization.whole_sum(call)(total)
    return exact


def insert_quantizer(before: fx.Node, function: Any, key: str, x: fx.Node) -> fx.Node:
    """Add a call of one of the functions above. Nothing reads it yet."""
    graph = before.graph
    with graph.inserting_before(before):
        node = graph.call_function(function, (next(iter(graph.nodes)), key, x))
    node.meta["val"] = x.meta["val"]
    if SAVES_COPIES in before.meta:
        node.meta[SAVES_COPIES] = True
    return node


def activation_of(node: fx.Node) -> Activation | None:
    """Of those that fold into a layer's node."""
    name, named = op_name(node), arguments(node)
    if name == "relu":
        return "relu"
    if name == "relu6" or (name == "hardtanh" and (named["min_val"], named["max_val"]) == (0, 6)):
        return "relu6"
    return "gelu" if name == "gelu" and named["approximate"] == "none" else None
