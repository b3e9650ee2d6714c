"""Packed layers as nodes of an ONNX model."""

import hashlib

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.exporting.functions import functions_for
from quantize_tool.layers import FORMAT_VERSION, NODE_INPUTS, STANDARD_DOMAIN, PackedLayer


class NodeWriter:
    """Makes layer nodes for one model, storing each distinct array and function once."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}
        self._defined: set[tuple[str, str]] = set()

    def constant(self, array: NDArray[np.generic]) -> ir.Value:
        key = (array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._constants:
            name = f"qt{len(self._constants)}"
            self._constants[key] = ir.val(name, const_value=ir.tensor(array, name=name))
            self._model.graph.register_initializer(self._constants[key])
        return self._constants[key]

    def node(
        self, layer: PackedLayer, domain: str, x: ir.Value | None, residual: ir.Value | None = None
    ) -> ir.Node:
        """A node for the layer, not yet in the graph."""
        self._define(layer, domain)
        named = {name: self.constant(array) for name, array in layer.stored_arrays().items()}
        inputs = [x, *(named.get(name) for name in NODE_INPUTS[1:-1]), residual]
        while inputs[-1] is None:
            inputs.pop()
        if layer.kind == "Weight":
            inputs.pop(0)
        return ir.node(layer.op_type, inputs, layer.attributes(), domain=domain, name=layer.name)

    def _define(self, layer: PackedLayer, domain: str) -> None:
        if (domain, layer.op_type) in self._defined:
            return
        self._defined.add((domain, layer.op_type))
        for used in (STANDARD_DOMAIN, domain):
            self._model.graph.opset_imports[used] = FORMAT_VERSION
        for proto in functions_for(layer, domain):
            function = ir.serde.deserialize_function(proto)
            self._model.functions.setdefault(function.identifier(), function)
