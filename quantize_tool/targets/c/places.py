"""Say where in the user's model a node of the LayerGraph comes from."""

import re

import onnx_ir as ir
from torch import fx, nn

from quantize_tool.capture.nodes import op_name, source_line
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.lowering.layer_graph import LayerGraph, inputs_of


def describe(graph: LayerGraph, lowered: nn.Module, node: ir.Node) -> str:
    """Such as "layer pool (max_pool3d at net.py:12)", or "stft at net.py:9, after layer stem"."""
    if isinstance(step := graph.step(node), PackedLayer):
        return f"layer {step.name} ({step.kind})"
    what, module = node.op_type, ""
    if origin := _origin(lowered, node):
        what = f"{op_name(origin) or what}{source_line(origin)}"
        paths = [path for path, _ in origin.meta.get("nn_module_stack", {}).values()]
        module = paths[-1].removeprefix("model").lstrip(".") if paths else ""
    if module:
        return f"layer {module} ({what})"
    pending, seen = [node], set()
    for found in pending:
        if isinstance(step := graph.step(found), PackedLayer):
            return f"{what}, after layer {step.name.removesuffix('#weight')}"
        sources = [source for value in inputs_of(found) if (source := value.producer())]
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return f"{what}, before the first quantized layer"


def _origin(lowered: nn.Module, node: ir.Node) -> fx.Node | None:
    """The exporter's stack trace ends in a line of the lowered module, which assigns to a node."""
    names = re.findall(
        r"^\s+(\w+) = ", node.metadata_props.get("pkg.torch.onnx.stack_trace", ""), re.M
    )
    nodes = lowered.graph.nodes if isinstance(lowered, fx.GraphModule) else ()
    return next((found for found in nodes if found.name in names[:1]), None)
