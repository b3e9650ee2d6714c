"""Which values of a graph are computed from which."""

from collections.abc import Iterable

import onnx_ir as ir

from quantize_tool.lowering.layer_graph import LayerGraph


def depending_on(graph: LayerGraph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources, and all that follows from them. A subgraph may read anything."""
    found = set(sources)
    for node in graph.nodes:
        has_subgraph = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if has_subgraph or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
