"""A quantized model as packed layers and a graph that only refers to them.

The weights never pass through the PyTorch exporter, so its optimiser cannot fold them to float.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from quantize_tool.capture.batch_axis import BatchAxes
from quantize_tool.capture.nodes import arguments, in_place_updates, op_name
from quantize_tool.capture.repair import pass_gradient
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import Quantizer
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.quantizer_nodes import quantize_input, quantize_weight, whole_sum
from quantize_tool.lowering import markers, recurrent
from quantize_tool.lowering.freezing import Freezer
from quantize_tool.schemes.activations import apply_frozen
from quantize_tool.schemes.byte_grids import ByteQuantizer


@dataclass(frozen=True)
class Lowered:
    """`module(*inputs)` holds a marker for each of `layers`, by index."""

    module: nn.Module
    layers: list[PackedLayer]
    #: Each layer's input shape for the example; empty for a bare weight.
    input_shapes: list[tuple[int, ...]]
    batch_axes: BatchAxes = field(default_factory=dict)
    #: Every tensor that `module` reads.
    tensors: list[Tensor] = field(default_factory=list)
    #: All else that decides what it does and that its code does not show, such as markers' shapes.
    settings: tuple[Hashable, ...] = ()
    #: By name, the grid of each marker that stands for a rounding to bytes.
    roundings: dict[str, Quantizer] = field(default_factory=dict)


@torch.no_grad()
def lower(model: QuantizedModel) -> Lowered:
    """The model must be on the CPU, in float32 and in eval mode."""
    return _Lowering(model).run()


class _Lowering:
    def __init__(self, model: QuantizedModel) -> None:
        self.quantization = model.quantization
        self.trace = model.quantization.eval_graph.trace
        self.freezer = Freezer(model)
        self.walk, self.layers, self.fused = (
            self.freezer.walk,
            self.freezer.layers,
            self.freezer.fused,
        )
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, Any] = {}
        self.bare_weights: dict[str, fx.Node] = {}
        self.holder = nn.Module()
        self.tensors: list[Tensor] = []
        self.settings: list[Hashable] = []
        self.roundings: dict[str, Quantizer] = {}

    def run(self) -> Lowered:
        for node in self.trace.input_nodes:
            self.copies[node] = self.graph.placeholder(node.name)
        # Freezing has done these once, and they would drag the float weight into the file.
        upkeep = {
            step
            for call in self.quantization.eval_graph.calls
            if call.site in self.freezer.frozen
            for step in in_place_updates(call.root)
        }
        for node in self.trace.module.graph.nodes:
            if node not in self.copies and node not in upkeep and not self._is_on_demand(node):
                self.copies[node] = self._translate(node)
        self.graph.eliminate_dead_code()
        module = fx.GraphModule(self.holder, self.graph)
        shapes, axes = self.freezer.input_shapes, self.quantization.interface.batch_axes
        return Lowered(
            module, self.layers, shapes, axes, self.tensors, tuple(self.settings), self.roundings
        )

    def _is_on_demand(self, node: fx.Node) -> bool:
        """Nodes that enter the new graph only if something there still reads them."""
        if node in self.fused:
            return False
        is_ours = (
            node.target in (quantize_weight, quantize_input, whole_sum) or node in self.walk.lazy
        )
        return node.op == "placeholder" or is_ours or node in self.freezer.absorbed

    def _copy_of(self, node: fx.Node) -> Any:
        if node not in self.copies:
            self.copies[node] = self._translate(node)
        return self.copies[node]

    def _hold(self, value: Any) -> fx.Node:
        name = f"c{len(self.holder._buffers) + len(self.holder._modules)}"
        if isinstance(value, Tensor):
            self.holder.register_buffer(name, value.detach())
            self.tensors.append(value.detach())
        else:
            self.holder.add_module(name, value)
            self.settings.append(value)
        return self.graph.get_attr(name)

    def _marker(self, index: int) -> Callable[..., Tensor]:
        layer = self.layers[index]
        geometry = layer.weight_shape, layer.strides, layer.pads, layer.dilations
        self.settings.append((index, layer.name, layer.kind, *geometry))
        return markers.layer(index, layer)

    def _translate(self, node: fx.Node) -> Any:
        if node.op in ("placeholder", "get_attr"):
            value = self.walk.value(node)
            return self._hold(value) if isinstance(value, Tensor | nn.Module) else value
        if node in self.fused:
            index, x, residual = self.fused[node]
            if residual and self.layers[index].residual_scale:
                residual = residual.all_input_nodes[-1]  # The layer rounds it itself.
            operands = [self._copy_of(operand) for operand in (x, residual) if operand]
            return self.graph.call_function(self._marker(index), tuple(operands))
        if node.target is quantize_weight:
            site = str(node.args[1])
            if site not in self.bare_weights:
                self.bare_weights[site] = self._bare_weight(site)
            return self.bare_weights[site]
        if node.target is quantize_input:
            return self._bare_input(str(node.args[1]), self._copy_of(node.all_input_nodes[-1]))
        if node.target is pass_gradient:
            return self._copy_of(node.all_input_nodes[0])
        if node.target is whole_sum:
            return self._copy_of(node.all_input_nodes[-1])
        if (value := _straight_through_value(node)) is not None:
            return self._copy_of(value)
        if node.op == "output":
            return self.graph.output(fx.node.map_arg(node.args[0], self._copy_of))
        if op_name(node) in recurrent.OPERATORS:
            named = fx.node.map_arg(arguments(node), self._copy_of)
            return self.graph.call_function(recurrent.recurrent_layers, (op_name(node), named))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._copy_of)
        assert callable(node.target)
        copy = self.graph.call_function(node.target, args, dict(kwargs))
        # So that an operator that cannot be written is refused with the user's line.
        copy.meta["stack_trace"] = node.meta.get("stack_trace")
        copy.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
        return copy

    def _bare_weight(self, name: str) -> fx.Node:
        site, index = self.quantization.sites[name], self.freezer.add_bare_weight(name)
        marker = self._marker(index)

        def bare_weight() -> Tensor:
            return site.from_rows(marker())

        return self.graph.call_function(bare_weight)

    def _bare_input(self, call: str, x: fx.Node) -> fx.Node:
        quantizer = self.quantization.input_quantizer(call)
        if isinstance(quantizer, ByteQuantizer):
            scale = np.array(float(quantizer.scale), np.float32)
            self.roundings[call] = Quantizer(quantizer.kind, int(quantizer.zero_point), scale)
            self.settings.append((call, "bytes"))

            def rounding(value: Tensor) -> Tensor:
                return markers.tap(call, value)

            return self.graph.call_function(rounding, (x,))
        if frozen := quantizer.freeze():
            constants = [x for x in (frozen.scale, frozen.thresholds) if x is not None]
            self.tensors += constants
            self.settings.append((call, frozen.kind, frozen.zero_point, len(constants)))
        else:
            self.settings.append(object())  # A user's quantizer may depend on anything.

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
