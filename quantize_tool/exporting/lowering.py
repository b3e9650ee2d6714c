"""Freeze a quantized model into packed layers and a graph that only refers to them.

The weights never pass through the PyTorch exporter, so its optimiser cannot fold them to float.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from quantize_tool.errors import QuantizeError
from quantize_tool.exporting import markers
from quantize_tool.exporting.epilogue import find_epilogue
from quantize_tool.exporting.geometry import convolution_geometry
from quantize_tool.graph.gradients import pass_gradient
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.nodes import arguments, example_shape, op_name, reachable
from quantize_tool.graph.rewrite import quantize_input, quantize_weight
from quantize_tool.graph.sites import Call, Site
from quantize_tool.graph.walk import Walk, latent_weights
from quantize_tool.layers import Floats, LayerKind, PackedLayer
from quantize_tool.packing import pack
from quantize_tool.schemes.activations import apply_frozen
from quantize_tool.schemes.weights import FrozenWeight


@dataclass(frozen=True)
class Lowered:
    """`module(*inputs)` holds a marker for each of `layers`, by index."""

    module: nn.Module
    layers: list[PackedLayer]
    #: Each layer's input shape for the example; empty for a bare weight.
    input_shapes: list[tuple[int, ...]]


def _floats(tensor: Tensor | None) -> Floats | None:
    return None if tensor is None else np.array(tensor.detach().float().numpy(), order="C")


@torch.no_grad()
def lower(model: QuantizedModel) -> Lowered:
    """The model must be on the CPU, in float32 and in eval mode."""
    return _Lowering(model).run()


class _Lowering:
    def __init__(self, model: QuantizedModel) -> None:
        self.quantization = model.quantization
        self.source = model.quantization.eval_graph
        self.walk = Walk(model, {})
        self.varying = reachable(self.source.trace.input_nodes, lambda node: node.users)
        self.frozen = {
            name: self.quantization.weight_quantizer(name).freeze(weight)
            for name, weight in latent_weights(model)
        }
        self.layers: list[PackedLayer] = []
        self.input_shapes: list[tuple[int, ...]] = []
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, Any] = {}
        #: For the last node that a layer absorbs: the layer's index, its input and its residual.
        self.fused: dict[fx.Node, tuple[int, fx.Node, fx.Node | None]] = {}
        self.absorbed: set[fx.Node] = set()
        self.holder = nn.Module()

    def run(self) -> Lowered:
        for call in self.source.calls:
            if call.site in self.frozen and call.role.input:
                self._fuse(call)
        trace = self.source.trace
        for node in trace.input_nodes:
            self.copies[node] = self.graph.placeholder(node.name)
        for node in trace.module.graph.nodes:
            if node not in self.copies and not self._is_on_demand(node):
                self.copies[node] = self._translate(node)
        self.graph.eliminate_dead_code()
        return Lowered(fx.GraphModule(self.holder, self.graph), self.layers, self.input_shapes)

    def _constant(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            sources = reachable([argument], lambda node: node.all_input_nodes)
            # A constant that something fills in place is not what its own node computed.
            is_written = any(
                user not in sources and op_name(user) in ("copy", "fill", "index_put")
                for source in sources
                for view in (source, *source.users)
                for user in view.users
            )
            if argument in self.varying or is_written:
                return None
        return self.walk.value(argument)

    def _add_layer(self, layer: PackedLayer, x: fx.Node | None) -> int:
        for role, array in layer.stored_arrays().items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise QuantizeError(
                    f"The {role} of layer {layer.name} is not finite. Training has diverged; "
                    "train again with a lower learning rate."
                )
        self.layers.append(layer)
        self.input_shapes.append(example_shape(x) if x else ())
        return len(self.layers) - 1

    def _packed(
        self, name: str, site: str, kind: LayerKind, shape: tuple[int, ...], weight: FrozenWeight
    ) -> PackedLayer:
        encoding = self.quantization.weight_quantizer(site).encoding
        try:
            packed = pack(weight.codes.numpy(), encoding)
        except ValueError as error:
            raise QuantizeError(f"Layer {name}: {error}. Correct the scheme's `encode`.") from error
        positive, negative = _floats(weight.positive_scale), _floats(weight.negative_scale)
        assert positive is not None and negative is not None
        return PackedLayer(name, kind, encoding, shape, packed, positive, negative)

    def _operand_weight(self, call: Call, site: Site) -> FrozenWeight | None:
        """The call's weight with output channels first; None if its scales run across them."""
        weight = self.frozen[call.site]
        operand = arguments(call.node)[call.role.weight]
        if operand.target is quantize_weight and site.channel_axis == call.role.channel_axis:
            return weight

        def as_operand(rows: Tensor, node: fx.Node = operand) -> Any:
            if node.target is quantize_weight:
                return site.from_rows(rows).contiguous()
            viewed = as_operand(rows, node.all_input_nodes[0])
            if op_name(node) in ("to", "type_as"):
                return viewed
            assert callable(node.target)
            return node.target(viewed, *node.args[1:], **node.kwargs)

        row_numbers = torch.arange(site.channels, dtype=torch.int32)[:, None].expand_as(
            weight.codes
        )
        codes, rows = (
            as_operand(values).movedim(call.role.channel_axis, 0).flatten(1)
            for values in (weight.codes, row_numbers)
        )
        if not (rows == rows[:, :1]).all():
            return None
        return FrozenWeight(codes, *(scale[rows[:, 0]] for scale in weight[1:]))

    def _fuse(self, call: Call) -> None:
        """Describe the call as one node. Where that fails, it keeps its operator and a Weight."""
        named, site = arguments(call.node), self.quantization.capture.sites[call.site]
        x, shape = named[call.role.input or ""], example_shape(call.operand)
        is_plain = named.get("alpha", 1) == named.get("beta", 1) == 1
        if call.role.kind == "transposed conv" or not is_plain:
            return
        if call.role.kind != "embedding" and call.name not in site.input_layouts:
            return
        weight = self._operand_weight(call, site)
        if weight is None:
            return
        if call.role.kind == "embedding":
            layer = self._packed(call.name, call.site, "Embedding", shape, weight)
            self.fused[call.node] = self._add_layer(layer, x), x, None
            return
        given_bias = named["self"] if op_name(call.node) == "addmm" else named.get("bias")
        channels = len(weight.codes)
        bias = torch.zeros(channels) if given_bias is None else self._constant(given_bias)
        if bias is None or bias.shape != (channels,):
            return
        x, fields = self._input_fields(call, x)
        is_conv = call.role.kind == "conv"
        after = find_epilogue(
            call.node, x, bias, 1 if is_conv else -1, self._constant, self.absorbed
        )
        weight = FrozenWeight(weight.codes, *(scale * after.gain for scale in weight[1:]))
        kind: Any = f"Conv{len(shape) - 2}d" if is_conv else "Linear"
        layer = replace(
            self._packed(
                call.name, call.site, kind, shape if is_conv else tuple(weight.codes.shape), weight
            ),
            bias=_floats(after.bias),
            activation=after.activation,
            has_residual=after.residual is not None,
            **fields,
            **(convolution_geometry(named, shape[2:]) if is_conv else {}),
        )
        self.fused[after.nodes[-1]] = self._add_layer(layer, x), x, after.residual
        self.absorbed.update(after.nodes)

    def _input_fields(self, call: Call, x: fx.Node) -> tuple[fx.Node, dict[str, Any]]:
        if x.target is not quantize_input:
            return x, {}
        frozen = self.quantization.input_quantizer(call.name).freeze()
        if frozen is None:
            return x, {}
        return x.all_input_nodes[-1], {
            "input_kind": frozen.kind,
            "input_scale": _floats(frozen.scale),
            "thresholds": _floats(frozen.thresholds),
            "zero_point": frozen.zero_point,
        }

    def _is_on_demand(self, node: fx.Node) -> bool:
        """Nodes that enter the new graph only if something there still reads them."""
        if node in self.fused:
            return False
        is_ours = node.target in (quantize_weight, quantize_input) or node in self.walk.lazy
        return node.op == "placeholder" or is_ours or node in self.absorbed

    def _copy_of(self, node: fx.Node) -> Any:
        if node not in self.copies:
            self.copies[node] = self._translate(node)
        return self.copies[node]

    def _hold(self, value: Any) -> fx.Node:
        name = f"c{len(self.holder._buffers) + len(self.holder._modules)}"
        if isinstance(value, Tensor):
            self.holder.register_buffer(name, value.detach())
        else:
            self.holder.add_module(name, value)
        return self.graph.get_attr(name)

    def _translate(self, node: fx.Node) -> Any:
        if node.op in ("placeholder", "get_attr"):
            value = self.walk.value(node)
            return self._hold(value) if isinstance(value, Tensor | nn.Module) else value
        if node in self.fused:
            index, x, residual = self.fused[node]
            operands = [self._copy_of(operand) for operand in (x, residual) if operand]
            return self.graph.call_function(
                markers.layer(index, self.layers[index]), tuple(operands)
            )
        if node.target is quantize_weight:
            return self._bare_weight(str(node.args[1]))
        if node.target is quantize_input:
            return self._bare_input(str(node.args[1]), self._copy_of(node.all_input_nodes[-1]))
        if node.target is pass_gradient:
            return self._copy_of(node.all_input_nodes[0])
        if (value := _straight_through_value(node)) is not None:
            return self._copy_of(value)
        if node.op == "output":
            return self.graph.output(fx.node.map_arg(node.args[0], self._copy_of))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._copy_of)
        assert callable(node.target)
        return self.graph.call_function(node.target, args, dict(kwargs))

    def _bare_weight(self, name: str) -> fx.Node:
        site, weight = self.quantization.capture.sites[name], self.frozen[name]
        layer = self._packed(f"{name}#weight", name, "Weight", tuple(weight.codes.shape), weight)
        marker = markers.layer(self._add_layer(layer, None), layer)

        def bare_weight() -> Tensor:
            return site.from_rows(marker())

        return self.graph.call_function(bare_weight)

    def _bare_input(self, call: str, x: fx.Node) -> fx.Node:
        quantizer = self.quantization.input_quantizer(call)
        frozen = quantizer.freeze()

        def bare_input(value: Tensor) -> Any:
            value = markers.tap(call, value)
            return apply_frozen(frozen, quantizer.layout, value) if frozen else quantizer(value)

        return self.graph.call_function(bare_input, (x,))


def _straight_through_value(node: fx.Node) -> fx.Node | None:
    """`value`, if the node is `value + (s - s.detach())`, which adds zero."""
    if op_name(node) != "add" or op_name(zero := node.args[1]) != "sub":
        return None
    assert isinstance(zero, fx.Node)
    value, detached = node.args[0], zero.args[1]
    if not isinstance(value, fx.Node) or not isinstance(detached, fx.Node):
        return None
    is_zero = op_name(detached) == "detach" and detached.args[0] is zero.args[0]
    same_type = str(value.meta.get("val")) == str(node.meta.get("val"))
    return value if is_zero and same_type and not zero.kwargs else None
