"""Nodes that make a file fail on sizes outside its limits. An ONNX shape cannot state a range."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize_tool.capture.size_limits import SizeLimit
from quantize_tool.capture.tracing import FreeAxes


def add_size_checks(
    graph: ir.Graph, input_names: Sequence[str], free: FreeAxes, limits: Sequence[SizeLimit]
) -> None:
    """Each check picks from a table of one zero, at an index that is past its end for a bad size.

    The zeros are added to the outputs' shapes, so that no optimiser can drop them.
    """

    def apply(operator: str, *inputs: Any, name: str | None = None, **settings: Any) -> Any:
        graph.append(node := ir.node(operator, inputs, settings, name=name))
        return node.outputs[0]

    def number(value: int) -> Any:
        return apply("Constant", value=ir.tensor(np.array([value], np.int64)))

    inputs, zero = dict(zip(input_names, graph.inputs, strict=True)), None
    for limit in (each for each in limits if any(axis in free[name] for name, axis in each.axes)):
        sizes = [apply("Gather", apply("Shape", inputs[n]), number(a)) for n, a in limit.axes]
        smallest, largest = apply("Min", *sizes), apply("Max", *sizes)
        excesses = [apply("Sub", number(limit.lowest), smallest)]
        if limit.highest is not None:
            excesses.append(apply("Sub", largest, number(limit.highest)))
        if limit.are_tied:
            excesses.append(apply("Sub", largest, smallest))
        # A runtime's error quotes the node's name.
        zero = apply(
            "Gather", zero or number(0), apply("Max", number(0), *excesses), name=str(limit)
        )
    for index, output in enumerate(list(graph.outputs) if zero else ()):
        if output.shape is not None and not len(output.shape):
            # onnxruntime 1.21 gives a scalar's empty shape an entry when a number is added to it.
            shape = apply("Slice", zero, number(0), zero)
        else:
            shape = apply("Add", apply("Shape", output), zero)
        checked = apply("Reshape", output, shape)
        checked.type, checked.shape = output.type, output.shape
        graph.outputs[index] = checked
