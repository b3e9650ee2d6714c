"""Packed layers as nodes of an ONNX model."""

import hashlib
from collections.abc import Callable, Iterable

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.layers import DOMAIN_VERSION, NODE_INPUTS, PackedLayer
from quantize_tool.targets.functions import functions_for


class NodeWriter:
    """Makes layer nodes for one model, storing each distinct array and function once."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}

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
        self.define(domain, layer.op_type, lambda: functions_for(layer, domain))
        inputs = self.inputs(layer, x, residual)
        return ir.node(layer.op_type, inputs, layer.attributes(), domain=domain, name=layer.name)

    def inputs(
        self, layer: PackedLayer, x: ir.Value | None, residual: ir.Value | None = None
    ) -> list[ir.Value | None]:
        named = {name: self.constant(array) for name, array in layer.stored_arrays().items()}
        inputs = [x, *(named.get(name) for name in NODE_INPUTS[1:-1]), residual]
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
