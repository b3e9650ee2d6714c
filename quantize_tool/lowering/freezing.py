"""Freeze each call of a quantized weight into a packed layer, with what folds into it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import (
    arguments,
    bias_argument,
    example_shape,
    op_name,
)
from quantize_tool.capture.site import Call, Site
from quantize_tool.formats.layers import LayerKind, PackedLayer
from quantize_tool.formats.levels import Floats
from quantize_tool.formats.packed_weight import PackedWeight
from quantize_tool.formats.whole_sums import with_whole_sums
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.quantizer_nodes import quantize_input, quantize_weight, whole_sum
from quantize_tool.graph.walk import Walk, latent_weights
from quantize_tool.lowering.epilogue import constants_of, find_epilogue
from quantize_tool.lowering.geometry import convolution_geometry
from quantize_tool.schemes.presets import FLOAT
from quantize_tool.schemes.weights import FrozenWeight
from quantize_tool.support.errors import QuantizeError


class Fused(NamedTuple):
    """A packed layer's number and its operands in the graph."""

    number: int
    x: fx.Node
    residual: fx.Node | None = None


def _floats(tensor: Tensor) -> Floats:
    return np.array(tensor.detach().float().numpy(), order="C")


class Freezer:
    """The packed layers of a model, and the nodes of its eval graph that they replace."""

    def __init__(self, model: QuantizedModel) -> None:
        self.quantization = model.quantization
        source = model.quantization.eval_graph
        self.walk = Walk(model, {})
        self._constant = constants_of(model, self.walk)
        self.frozen = {
            name: self.quantization.weight_quantizer(name).freeze(weight)
            for name, weight in latent_weights(model)
        }
        self.layers: list[PackedLayer] = []
        self.input_shapes: list[tuple[int, ...]] = []
        #: By the last node that each layer absorbs.
        self.fused: dict[fx.Node, Fused] = {}
        self.absorbed: set[fx.Node] = set()
        for call in source.calls:
            if call.site in self.frozen and call.role.input:
                self._fuse(call)

    def add_bare_weight(self, site: str) -> int:
        """The number of a new layer that only unpacks the weight, as rows."""
        weight = self.frozen[site]
        layer = self._packed(f"{site}#weight", site, "Weight", tuple(weight.codes.shape), weight)
        return self._add_layer(layer, None)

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
        codec = self.quantization.weight_quantizer(site).codec
        codes, scales = weight.codes.numpy().reshape(shape), map(_floats, weight[1:])
        try:
            return PackedLayer(name, kind, PackedWeight.of(codec, codes, *scales))
        except ValueError as error:
            raise QuantizeError(f"Layer {name}: {error}. Correct the scheme's `encode`.") from error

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
            return node.target(viewed, *self.walk.value(node.args[1:]), **node.kwargs)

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
        named, site = arguments(call.node), self.quantization.sites[call.site]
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
            self.fused[call.node] = Fused(self._add_layer(layer, x), x)
            return
        given_bias = bias_argument(call.node)
        channels = len(weight.codes)
        bias = torch.zeros(channels) if given_bias is None else self._constant(given_bias)
        if bias is None or bias.shape != (channels,):
            return
        x, fields = self._input_fields(x, self.quantization.plan[call.site].activations != FLOAT)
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
            **self._residual_fields(after.residual),
            **(convolution_geometry(named, shape[2:]) if is_conv else {}),
        )
        number = self._add_layer(layer, x)
        if any(node.target is whole_sum for node in after.nodes):
            self.layers[number] = with_whole_sums(layer)
        self.fused[after.nodes[-1]] = Fused(number, x, after.residual)
        self.absorbed.update(after.nodes)

    def _residual_fields(self, residual: fx.Node | None) -> dict[str, Any]:
        """Empty unless the residual is the levels that an earlier packed layer reads."""
        if residual is None or residual.target is not quantize_input:
            return {}
        for layer in self.layers:
            is_source = layer.name == residual.args[1] and not layer.is_on_bytes
            if is_source and layer.input_scale is not None:
                scale = float(layer.input_scale)
                return {"residual_scale": scale, "residual_zero_point": layer.zero_point}
        return {}

    def _input_fields(self, x: fx.Node, is_quantized: bool) -> tuple[fx.Node, dict[str, Any]]:
        """A layer of floats may still read a value that was rounded for others."""
        if x.target is not quantize_input or not is_quantized:
            return x, {}
        frozen = self.quantization.input_quantizer(str(x.args[1])).freeze()
        if frozen is None:
            return x, {}
        arrays = {"input_scale": frozen.scale, "thresholds": frozen.thresholds}
        fields = {role: _floats(array) for role, array in arrays.items() if array is not None}
        kind = {"input_kind": frozen.kind, "zero_point": frozen.zero_point}
        return x.all_input_nodes[-1], kind | fields
