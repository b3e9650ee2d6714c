"""The steps of a LayerGraph as nodes of an ONNX model."""

import hashlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.layers import (
    DOMAIN_VERSION,
    KERNEL_DOMAIN,
    NODE_INPUTS,
    TAP_SUFFIX,
    PackedLayer,
)
from quantize_tool.formats.levels import LevelStep, Quantize
from quantize_tool.formats.transformer import Attention, LayerNorm
from quantize_tool.lowering import markers
from quantize_tool.lowering.layer_graph import LayerGraph, Tap, inputs_of
from quantize_tool.targets.functions import functions_for
from quantize_tool.targets.level_functions import level_functions
from quantize_tool.targets.transformer_functions import transformer_functions


class NodeWriter:
    """Makes layer nodes for one model, storing each distinct array and function once."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}
        #: By signature, the number of each variant.
        self._slots: dict[str, dict[str, int]] = {}

    def constant(self, array: NDArray[np.generic]) -> ir.Value:
        key = (array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest())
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
        op_type = layer.op_type
        attributes = layer.attributes()
        if domain == KERNEL_DOMAIN and layer.version > 1:
            # Registering an op_type for every variant would cost each session some 15 MB.
            slots = self._slots.setdefault(layer.signature, {})
            variant = layer.op_type + "_merged" * bool(layer.merges)  # It has one more attribute.
            op_type = f"{layer.signature}{slots.setdefault(variant, len(slots))}"
            attributes["variant"] = layer.op_type

        def functions() -> list[onnx.FunctionProto]:
            *helpers, own = (
                level_functions(layer) if layer.takes_levels else functions_for(layer, domain)
            )
            own.name, own.attribute[:] = op_type, list(attributes)
            return [*helpers, own]

        self.define(domain, op_type, functions)
        inputs, outputs = self.inputs(layer, x, residual), layer.gives_floats + bool(layer.output)
        return ir.node(
            op_type, inputs, attributes, domain=domain, name=layer.name, num_outputs=outputs
        )

    def level_node(self, step: LevelStep, x: ir.Value, name: str | None) -> ir.Node:
        self.define(KERNEL_DOMAIN, step.op_type, lambda: level_functions(step))
        rule = [self.constant(step.quantizer.array)] if isinstance(step, Quantize) else []
        return ir.node(step.op_type, [x, *rule], step.attributes(), domain=KERNEL_DOMAIN, name=name)

    def transformer_node(
        self, step: Attention | LayerNorm, inputs: Sequence[ir.Value], name: str | None
    ) -> ir.Node:
        self.define(KERNEL_DOMAIN, step.op_type, lambda: transformer_functions(step))
        return ir.node(step.op_type, inputs, step.attributes(), domain=KERNEL_DOMAIN, name=name)

    def inputs(
        self, layer: PackedLayer, x: ir.Value | None, residual: ir.Value | None = None
    ) -> list[ir.Value | None]:
        named = {name: self.constant(array) for name, array in layer.stored_arrays().items()}
        inputs = [x, *(named.get(name) for name in NODE_INPUTS[1:-1]), residual]
        inputs.append(self.constant(layer.output.array) if layer.output else None)
        while inputs[-1] is None:
            inputs.pop()
        return inputs[1:] if layer.kind == "Weight" else inputs

    def define(
        self, domain: str, op_type: str, build: Callable[[], Iterable[onnx.FunctionProto]]
    ) -> None:
        """Add an operator's function and its helpers, unless the model has them."""
        if (domain, op_type, "") in self._model.functions:
            return
        self._model.graph.opset_imports[domain] = DOMAIN_VERSION
        for proto in build():
            function = ir.serde.deserialize_function(proto)
            self._model.functions.setdefault(function.identifier(), function)
            for used, version in function.opset_imports.items():
                self._model.graph.opset_imports.setdefault(used, version)


def write_steps(
    graph: LayerGraph, write_layer: Callable[[NodeWriter, PackedLayer, Sequence[ir.Value]], ir.Node]
) -> None:
    """Replace each step by a node. `write_layer` is given a layer's input and residual."""
    writer, target = NodeWriter(graph.model), graph.model.graph
    for number, node in enumerate(target.all_nodes()):
        node.name = f"n{number}"
    for old in graph.nodes:
        step, operands = graph.step(old), inputs_of(old)
        if step is None:
            continue
        if isinstance(step, PackedLayer):
            new = write_layer(writer, step, operands)
        elif isinstance(step, Tap):
            new = ir.node("Identity", operands, name=f"{step.call}{TAP_SUFFIX}")
        elif isinstance(step, Attention | LayerNorm):
            new = writer.transformer_node(step, operands, old.name)
        else:
            new = writer.level_node(step, operands[0], old.name)
        ir.convenience.replace_nodes_and_values(target, old, [old], [new], old.outputs, new.outputs)
    target.opset_imports.pop(markers.DOMAIN, None)
