"""The float network of an exported file: the same weights, with no input quantizer or packing."""

import onnx
from onnx import helper

from quantize_tool.formats.layers import QUANTIZED_INPUT

#: The helpers that round, or that read what was rounded.
_ROUNDINGS = (
    "Round",
    "Compare",
    "Dequantize",
    "ToBytes",
    "ToBytesClipped",
    "FromBytes",
    "WholeNumbers",
)


def float_twin(model: onnx.ModelProto) -> onnx.ModelProto:
    """Edit a portable file's functions in place, so that folding constants leaves plain floats."""
    del model.graph.value_info[:]
    for function in model.functions:
        nodes = list(function.node)
        if function.name in _ROUNDINGS:
            nodes = [helper.make_node("Identity", ["x"], ["y"])]
        elif function.name.startswith("HasNan"):
            nodes = [helper.make_node("Constant", [], ["y"], value_int=0)]
        elif function.name == "RowSteps":
            nodes = [helper.make_node("Constant", [], ["y"], value_float=1.0)]
        elif function.name.startswith("DigitProduct"):
            nodes = [helper.make_node("MatMul", ["x", "weight"], ["y"])]
        elif function.name == "Pool":
            nodes = [nodes[0], helper.make_node("Identity", nodes[0].output, ["y"])]
        elif function.name.startswith("Embedding"):
            nodes = _whole_table(nodes)
        elif not function.name.startswith("Levels"):
            nodes = _without_quantizer(nodes)
        del function.node[:]
        function.node.extend(nodes)
    return model


def _whole_table(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Unpack every row and then pick, where the function picks and then unpacks."""
    nodes[-1].output[0] = "all_rows"
    unpacking = [
        helper.make_node("Identity", node.input[:1], node.output) if "x" in node.input else node
        for node in nodes
    ]
    return [*unpacking, helper.make_node("Gather", ["all_rows", "x"], ["y"])]


def _without_quantizer(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Drop the steps that a layer's function starts with, up to its quantized input."""
    for number, node in enumerate(nodes):
        if QUANTIZED_INPUT in node.output:
            shared = [earlier for earlier in nodes[:number] if earlier.op_type == "Constant"]
            unchanged = helper.make_node("Identity", ["x"], node.output)
            return [*shared, unchanged, *nodes[number + 1 :]]
    return nodes
