"""What follows a layer and can be folded into its node: bias, BatchNorm, residual, activation."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import (
    aliases_of,
    arguments,
    bias_argument,
    example_shape,
    mutates,
    op_name,
    reachable,
    tensor_of,
    writers_of,
)
from quantize_tool.formats.layers import Activation
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.quantizer_nodes import activation_of, whole_sum
from quantize_tool.graph.walk import Walk

#: The value of an argument that does not depend on the model's inputs; None for one that does.
Constant = Callable[[Any], Any]


@dataclass
class Epilogue:
    """activation(gain * product + bias + residual), and the nodes that this replaces."""

    gain: Tensor
    bias: Tensor
    nodes: list[fx.Node] = field(default_factory=list)
    residual: fx.Node | None = None
    activation: Activation = "none"


def constants_of(model: QuantizedModel, walk: Walk) -> Constant:
    """`walk` is one of the model in eval mode, with no inputs."""
    varying = reachable(model.quantization.eval_graph.trace.input_nodes, lambda node: node.users)

    def constant(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            sources = reachable([argument], lambda node: node.all_input_nodes)
            # A constant that something fills in place is not what its own node computed.
            is_written = any(
                user not in sources and mutates(user) and user.args[0] is view
                for source in sources
                for view in aliases_of(source)
                for user in view.users
            )
            if argument in varying or is_written:
                return None
        return walk.value(argument)

    return constant


@torch.no_grad()
def folded_affines(model: QuantizedModel) -> dict[str, Epilogue]:
    """By site, on the CPU, the epilogue of each layer that a model in eval mode calls once."""
    quantization, on_device, found = model.quantization, constants_of(model, Walk(model, {})), {}

    def constant(argument: Any) -> Any:
        """Apple's GPUs have no float64."""
        return value.cpu() if isinstance(value := on_device(argument), Tensor) else value

    uses = Counter(call.site for call in quantization.eval_graph.calls)
    for call in quantization.eval_graph.calls:
        site, axis = quantization.sites[call.site], 1 if call.role.kind == "conv" else -1
        is_layer = call.role.kind in ("conv", "linear") and call.name in site.input_layouts
        if uses[call.site] > 1 or not is_layer:
            continue
        given = bias_argument(call.node)
        bias = constant(given) if given else torch.zeros(site.channels)
        if bias is not None and bias.shape == (site.channels,) == (example_shape(call.node)[axis],):
            x = arguments(call.node)[call.role.input or ""]
            found[call.site] = find_epilogue(call.node, x, bias, axis, constant, ())
    return found


def find_epilogue(
    layer: fx.Node,
    x: fx.Node,
    bias: Tensor,
    axis: int,
    constant: Constant,
    taken: Container[fx.Node],
) -> Epilogue:
    """`axis` is the output's channel axis. Folding is in float64, so it is the same everywhere."""
    found = Epilogue(torch.ones_like(bias, dtype=torch.float64), bias.double(), [layer])
    # The fused node runs where the last of its parts stood, so its inputs must last till then.
    written = {writer for writer in writers_of(x) if writer > layer}
    while found.activation == "none" and len(found.nodes[-1].users) == 1:
        last, node = found.nodes[-1], next(iter(found.nodes[-1].users))
        if node in taken or any(writer < node for writer in written):
            break
        if _is_identity(node):
            pass
        elif activation := activation_of(node):
            found.activation = activation
        elif found.residual is not None:
            break
        elif affine := _affine(node, last, axis, constant):
            found.gain, found.bias = found.gain * affine[0], found.bias * affine[0] + affine[1]
        elif residual := _residual(node, last):
            found.residual = residual
            written |= {writer for writer in writers_of(residual) if writer > node}
        else:
            break
        found.nodes.append(node)
    return found


def _is_identity(node: fx.Node) -> bool:
    is_dropout = op_name(node) in ("dropout", "feature_dropout")
    return node.target is whole_sum or (is_dropout and not arguments(node)["train"])


def _other_operand(node: fx.Node, last: fx.Node) -> Any:
    named = arguments(node)
    if named.get("alpha", 1) != 1 or named["self"] is named["other"]:
        return None
    if named["self"] is last:
        return named["other"]
    return None if mutates(node) else named["self"]


def _affine(node: fx.Node, last: fx.Node, axis: int, constant: Constant) -> tuple[Any, Any] | None:
    """The gain and shift for each channel, if that is all the node applies."""
    output = last.meta["val"]
    if op_name(node) == "batch_norm":
        named = arguments(node)
        if named["training"] or named["input"] is not last or axis % output.ndim != 1:
            return None
        values = {}
        for key, default in {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}.items():
            value = torch.tensor(default) if named[key] is None else constant(named[key])
            if value is None:
                return None
            values[key] = value.double()
        gain = values["weight"] / (values["running_var"] + named["eps"]).sqrt()
        return gain, values["bias"] - values["running_mean"] * gain
    if op_name(node) not in ("add", "mul"):
        return None
    operand = constant(_other_operand(node, last))
    if operand is None or node.meta["val"].dtype != output.dtype:
        return None
    factor = torch.as_tensor(operand, dtype=torch.float64)
    shape = (1,) * (output.ndim - factor.ndim) + tuple(factor.shape)
    if len(shape) != output.ndim or shape[axis] != factor.numel():
        return None
    if factor.numel() not in (1, output.shape[axis]) or not factor.isfinite().all():
        return None
    return (1.0, factor.flatten()) if op_name(node) == "add" else (factor.flatten(), 0.0)


def _residual(node: fx.Node, last: fx.Node) -> fx.Node | None:
    other = _other_operand(node, last) if op_name(node) == "add" else None
    addend, result = tensor_of(other), last.meta["val"]
    if addend is None or addend.dtype != result.dtype or str(addend.shape) != str(result.shape):
        return None
    assert isinstance(other, fx.Node)
    return other
