"""Walk a LayerGraph of fixed sizes, and turn each node into operations of a C program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from quantize_tool.formats.layers import OPSET, PackedLayer
from quantize_tool.lowering.layer_graph import LayerGraph, Tap
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option
from quantize_tool.targets.c import (
    elementwise,
    indexing,
    pooling,
    products,
    recurrent,
    reductions,
    views,
    whole_numbers,
)
from quantize_tool.targets.c.operands import Operands, Packed, Value, as_tensor
from quantize_tool.targets.c.program import Program, Untranslatable
from quantize_tool.targets.c.quantized import add_layer
from quantize_tool.targets.c.tensors import Tensor
from quantize_tool.targets.c.weights import Weights

TRANSLATIONS = {
    operator: translation
    for part in (elementwise, views, indexing, pooling, reductions, products, recurrent)
    for operator, translation in part.TRANSLATIONS.items()
}
#: Operators that only move the values of their first input, or of all their inputs for Concat.
_MOVES = {*views.TRANSLATIONS, "Concat", "Gather"}
_FEATURES = "Compute the features outside the model, and pass them in."
_ADVICE = {"STFT": _FEATURES, "DFT": _FEATURES}


def build(
    graph: LayerGraph,
    inputs: Sequence[Tensor],
    exact: set[ir.Value],
    describe: Callable[[ir.Node], str],
) -> tuple[Program, list[Tensor]]:
    """The program and its outputs. `describe` names a node that has to be refused."""
    program, source = Program(), graph.model.graph
    values: dict[ir.Value, Value] = dict(zip(source.inputs, inputs, strict=True))
    values |= {
        v: v.const_value.numpy() for v in source.initializers.values() if v.const_value is not None
    }
    for node in graph.nodes:
        operands = Operands(
            program, node, [values[value] if value else None for value in node.inputs]
        )
        try:
            results = _results(operands, graph.step(node), exact)
            if any(graph.readers(value) for value in node.outputs[len(results) :]):
                raise Untranslatable("the C operators give only its first result")
        except Untranslatable as reason:
            advice = _ADVICE.get(
                node.op_type, f"Change that part, or choose another {Option('target')}."
            )
            raise InputError(
                f"{Option('target', 'c')} cannot hold {describe(node)}: {reason}. {advice}"
            ) from None
        values.update(zip(node.outputs, results, strict=False))
    return program, [as_tensor(values[value]) for value in source.outputs]


def _results(operands: Operands, step: object, exact: set[ir.Value]) -> Sequence[Value]:
    node, given = operands.node, [value for value in operands.values if value is not None]
    if isinstance(step, PackedLayer):
        return [add_layer(operands.program, step, *_on_floats(operands).tensors())]
    if isinstance(step, Tap):
        operands.program.observe(step.call, x := operands.tensor())
        return [x]
    if node.op_type in ("Shape", "Size"):
        return _evaluate(node, [np.broadcast_to(np.float32(0), given[0].shape)])
    is_fixed = not node.op_type.startswith(("Random", "Bernoulli", "If", "Loop", "Scan"))
    if is_fixed and not any(isinstance(value, Tensor | Packed) for value in given):
        return _evaluate(node, operands.values)
    if node.op_type not in views.TRANSLATIONS:
        if result := whole_numbers.translate(operands, exact, TRANSLATIONS.get(node.op_type)):
            return [result]
        operands = _on_floats(operands)
    if node.op_type not in TRANSLATIONS:
        raise Untranslatable(f"there is no C operator for {node.op_type}")
    if node.op_type in _MOVES and not any(isinstance(value, Tensor) for value in given):
        return _moved_weights(operands)
    return _translate(operands)


def _on_floats(operands: Operands) -> Operands:
    values = [whole_numbers.as_floats(operands.program, value) for value in operands.values]
    return replace(operands, values=values)


def _translate(operands: Operands) -> Sequence[Tensor]:
    results = TRANSLATIONS[operands.node.op_type](operands)
    return [results] if isinstance(results, Tensor) else results


def _evaluate(node: ir.Node, inputs: Sequence[Any]) -> list[NDArray[Any]]:
    """A node's outputs for known inputs, from ONNX's own implementation."""
    names = ["" if value is None else f"input{number}" for number, value in enumerate(inputs)]
    proto = onnx.helper.make_node(node.op_type, names, [f"y{n}" for n in range(len(node.outputs))])
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    feed = {name: value for name, value in zip(names, inputs, strict=True) if name}
    results: Any = ReferenceEvaluator(proto, opsets={"": OPSET}).run(None, feed)
    return [np.asarray(result) for result in results]


def _moved_weights(operands: Operands) -> list[Packed]:
    """Apply the node to the codes and the scales alike, so that its results stay packed."""
    count = len(operands.values) if operands.node.op_type == "Concat" else 1
    weights = [found for index in range(count) if (found := operands.weights(index))]
    rest = [operands.array(index, "indices") for index in range(count, len(operands.values))]
    parts = [_evaluate(operands.node, [*arrays, *rest]) for arrays in zip(*weights, strict=True)]

    def packed(number: int, arrays: Sequence[NDArray[Any]]) -> Packed:
        return Packed(Weights(*arrays), lambda: _translate(operands)[number])

    return [packed(*result) for result in enumerate(zip(*parts, strict=True))]
