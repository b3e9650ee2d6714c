"""The steps of a LayerGraph as nodes of an ONNX model."""

import hashlib
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.decoder import DecoderStep
from quantize_tool.formats.half_floats import narrowed_bias, narrowed_scales
from quantize_tool.formats.layers import (
    DEQUANTIZE,
    KERNEL_DOMAIN,
    NODE_INPUTS,
    ONE_SCALE_SUFFIX,
    STANDARD_DOMAIN,
    TAP_SUFFIX,
    PackedLayer,
)
from quantize_tool.formats.levels import DequantizeStep, LevelStep, QuantizeStep, Rounding
from quantize_tool.formats.transformer import OPERANDS, Attention, LayerNorm
from quantize_tool.formats.versions import BYTES_VERSION, slot_name
from quantize_tool.lowering import markers
from quantize_tool.lowering.layer_graph import LayerGraph, Tap, inputs_of, sizes_of
from quantize_tool.targets.byte_functions import (
    byte_layer_body,
    dequantize_body,
    function_suffix,
    quantize_body,
    rounding_body,
)
from quantize_tool.targets.decoder_functions import decoder_body
from quantize_tool.targets.function_builder import Body, define
from quantize_tool.targets.functions import has_one_scale, layer_body
from quantize_tool.targets.level_functions import level_layer_body, level_step_body
from quantize_tool.targets.row_functions import (
    can_take_digits,
    has_whole_rows,
    row_layer_body,
    row_suffix,
)
from quantize_tool.targets.transformer_functions import transformer_body


class NodeWriter:
    """Makes layer nodes for one model, storing each distinct array and function once."""

    def __init__(
        self,
        model: ir.Model,
        layers: Sequence[PackedLayer] = (),
        whole: Container[str] = (),
        is_decoder: bool = False,
    ) -> None:
        """`layers` are those that it will write. Attention takes all heads of `whole` operands."""
        self._model, self._whole, self._is_decoder = model, whole, is_decoder
        #: One function serves a type of version 1, so it must suit all the layers of that type.
        self._in_float = {x.op_type for x in layers if x.version == 1 and not self._is_whole(x)}
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}
        #: By signature and version, the number of each variant.
        self._slots: dict[tuple[str, int], dict[str, int]] = {}

    def _is_whole(self, layer: PackedLayer) -> bool:
        """Whether its function can be a product of whole numbers."""
        return has_whole_rows(layer) or (self._is_decoder and can_take_digits(layer))

    def constant(self, array: NDArray[np.generic]) -> ir.Value:
        key = (array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._constants:
            name = f"qt{len(self._constants)}"
            self._constants[key] = ir.val(name, const_value=ir.tensor(array, name=name))
            self._model.graph.register_initializer(self._constants[key])
        return self._constants[key]

    def node(
        self,
        layer: PackedLayer,
        domain: str,
        x: ir.Value | None = None,
        residual: ir.Value | None = None,
    ) -> ir.Node:
        """A node for the layer, not yet in the graph."""
        op_type = layer.op_type + ONE_SCALE_SUFFIX * has_one_scale(layer)
        body: Body = partial(level_layer_body if layer.takes_levels else layer_body, layer)
        if layer.is_on_bytes:
            body, op_type = partial(byte_layer_body, layer), op_type + function_suffix(layer)
        elif self._is_whole(layer) and layer.op_type not in self._in_float:
            body, op_type = partial(row_layer_body, layer), op_type + row_suffix(layer)
        attributes = layer.attributes()
        # Each of these is one more attribute.
        op_type += "_merged" * bool(layer.merges) + "_unequal" * bool(layer.merged_rows)
        if domain == KERNEL_DOMAIN and layer.version > 1:
            slots = self._slots.setdefault((layer.signature, layer.version), {})
            number = slots.setdefault(op_type, len(slots))
            op_type = slot_name(layer.signature, layer.version, number)
            attributes["variant"] = layer.op_type
        inputs = self.inputs(layer, x, residual)
        outputs = ["y"] * layer.gives_floats + ["levels"] * bool(layer.output)
        return self.operator(domain, op_type, layer.name, inputs, attributes, body, outputs)

    def step_node(
        self,
        step: LevelStep | Attention | LayerNorm | DecoderStep,
        operands: list[ir.Value],
        name: str | None,
    ) -> ir.Node:
        """A node without weights, not yet in the graph."""
        if isinstance(step, DecoderStep):
            named = dict(zip(step.inputs, operands, strict=True))
            described = step.op_type, name, named, step.attributes(), partial(decoder_body, step)
            return self.operator(KERNEL_DOMAIN, *described, step.outputs)
        if isinstance(step, Attention | LayerNorm):
            names = [*OPERANDS, "mask"] if isinstance(step, Attention) else ["x", "gain", "bias"]
            body: Body = partial(transformer_body, step, self._whole)
        elif isinstance(step, QuantizeStep) and step.quantizer.rule == "bytes":
            names, body = ["x", "rule"], quantize_body
        else:
            names, body = ["x", "rule"], partial(level_step_body, step)
        rule = [self.constant(step.quantizer.array)] if isinstance(step, QuantizeStep) else []
        inputs = dict(zip(names, [*operands, *rule], strict=False))
        return self.operator(KERNEL_DOMAIN, step.op_type, name, inputs, step.attributes(), body)

    def rounding_nodes(self, step: Rounding | DequantizeStep, x: ir.Value) -> list[ir.Node]:
        """The last has a name by which validation finds the bytes, and their channel axis."""
        quantizer, nodes = step.quantizer, []
        inputs = {"x": x, "scale": self.constant(quantizer.array)}
        version = {"format_version": BYTES_VERSION}
        if isinstance(step, Rounding):
            attributes, body = version | quantizer.attributes(), partial(rounding_body, quantizer)
            op_type = f"Quantize_{quantizer.kind}"
            nodes.append(self.operator(STANDARD_DOMAIN, op_type, None, inputs, attributes, body))
            inputs["x"] = nodes[0].outputs[0]
        attributes = version | {"zero_point": quantizer.zero_point, "axis": 1 if nodes else -1}
        name = f"{step.call}{TAP_SUFFIX}"
        last = self.operator(STANDARD_DOMAIN, DEQUANTIZE, name, inputs, attributes, dequantize_body)
        return [*nodes, last]

    def inputs(
        self, layer: PackedLayer, x: ir.Value | None, residual: ir.Value | None = None
    ) -> dict[str, ir.Value | None]:
        """Each input of the layer's function by name, with None for one that the layer lacks."""
        arrays = layer.stored_arrays()
        if layer.takes_half_floats:
            arrays["positive_scale"] = narrowed_scales(layer.positive_scale)
            arrays["negative_scale"] = narrowed_scales(layer.negative_scale)
            arrays |= {} if layer.bias is None else {"bias": narrowed_bias(layer.bias)}
        given = {name: self.constant(array) for name, array in arrays.items()}
        names = {"Weight": NODE_INPUTS[1:4], "Embedding": NODE_INPUTS[:4]}.get(layer.kind)
        inputs = {n: {"x": x, "residual": residual, **given}.get(n) for n in names or NODE_INPUTS}
        return inputs | ({"rule": self.constant(layer.output.array)} if layer.output else {})

    def operator(
        self,
        domain: str,
        op_type: str,
        name: str | None,
        inputs: Mapping[str, ir.Value | None],
        attributes: Mapping[str, Any],
        body: Body,
        outputs: Sequence[str] = ("y",),
    ) -> ir.Node:
        """A node, not yet in the graph. The first of its type gives the model its function."""
        define(self._model, domain, op_type, list(inputs), attributes, body, outputs)
        given = list(inputs.values())
        while given[-1] is None:
            given.pop()
        return ir.node(
            op_type, given, attributes, domain=domain, name=name, num_outputs=len(outputs)
        )


def write_steps(
    graph: LayerGraph,
    write_layer: Callable[[NodeWriter, PackedLayer, Sequence[ir.Value]], ir.Node],
    is_decoder: bool = False,
) -> None:
    """Replace each step by a node. `write_layer` is given a layer's input and residual."""
    layers, target = [layer for _, layer in graph.steps(PackedLayer)], graph.model.graph
    writer = NodeWriter(graph.model, layers, _whole_operands(graph), is_decoder)
    for number, node in enumerate(target.all_nodes()):
        node.name = f"n{number}"
    for old in graph.nodes:
        step, operands = graph.step(old), inputs_of(old)
        if step is None:
            continue
        if isinstance(step, PackedLayer):
            new = [write_layer(writer, step, operands)]
        elif isinstance(step, Tap):
            new = [ir.node("Identity", operands, name=f"{step.call}{TAP_SUFFIX}")]
        elif isinstance(step, Rounding | DequantizeStep):
            new = writer.rounding_nodes(step, *operands)
        else:
            new = [writer.step_node(step, operands, old.name)]
        ir.convenience.replace_nodes_and_values(
            target, old, [old], new, old.outputs, new[-1].outputs
        )
    target.opset_imports.pop(markers.DOMAIN, None)


def _whole_operands(graph: LayerGraph) -> set[str]:
    """Those of which every attention takes all the heads."""
    return set(OPERANDS) - {
        name
        for node, step in graph.steps(Attention)
        for name, heads, x in zip(OPERANDS, step.operands, inputs_of(node), strict=False)
        if heads.first or heads.end != sizes_of(x)[heads.perm[1]]
    }
