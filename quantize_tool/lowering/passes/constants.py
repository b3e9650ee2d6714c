"""Store the model's own constants, such as masks and tables of positions, once and compactly."""

import hashlib
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

#: Of elements. Below this, the nodes that expand a constant would take the room that they save.
_SMALLEST = 1024
SMALLEST_TO_HALVE = 24
_HALVES: dict[ir.DataType, type] = {ir.DataType.FLOAT: np.float16, ir.DataType.INT64: np.int16}


def share_constants(graph: ir.Graph) -> None:
    """Let all readers of equal constants read one of them."""
    kept: dict[tuple[object, ...], ir.Value] = {}
    shapes: dict[tuple[object, ...], list[ir.Value]] = {}
    for value in graph.initializers.values():
        if (tensor := value.const_value) is not None and not value.is_graph_output():
            shapes.setdefault((tensor.dtype, *tensor.shape), []).append(value)
    for shape, values in shapes.items():
        for value in values if len(values) > 1 else ():
            assert value.const_value is not None
            key = shape, hashlib.sha256(value.const_value.tobytes()).digest()
            if kept.setdefault(key, value) is not value:
                value.replace_all_uses_with(kept[key])


def narrow_constants(graph: ir.Graph, values: list[ir.Value], to_16_bits: bool = False) -> None:
    """Store them exactly in fewer bytes, which a runtime expands at load."""
    _as_bytes(graph, values)
    if to_16_bits:
        _in_16_bits(graph, values)


def _in_16_bits(graph: ir.Graph, values: list[ir.Value]) -> None:
    for value in values:
        tensor = value.const_value
        if tensor is None or not value.uses() or tensor.size < SMALLEST_TO_HALVE:
            continue
        if tensor.dtype not in _HALVES:
            continue
        with np.errstate(over="ignore"):
            half: NDArray[Any] = tensor.numpy().astype(_HALVES[tensor.dtype])
        if np.array_equal(half, tensor.numpy()):
            stored = ir.val(f"{value.name}#half", const_value=ir.tensor(half))
            graph.register_initializer(stored)
            graph.insert_before(graph[0], cast := ir.node("Cast", [stored], {"to": tensor.dtype}))
            value.replace_all_uses_with(cast.outputs[0])


def _as_bytes(graph: ir.Graph, values: list[ir.Value]) -> None:
    """For those with at most 256 different values."""
    for value in values:
        tensor = value.const_value
        if tensor is None or not value.uses() or tensor.size < _SMALLEST or len(tensor.shape) < 2:
            continue
        if tensor.dtype not in (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64):
            continue
        array = tensor.numpy()
        bits = array.reshape(-1).view(f"i{array.itemsize}")
        # The first few tell a weight from a mask, without sorting it all.
        if len(np.unique(bits[:_SMALLEST])) > 256 or len(table := np.unique(bits)) > 256:
            continue
        places = np.searchsorted(table, bits).astype(np.uint8).reshape(array.shape)
        parts = {"places": places, "table": table.view(array.dtype)}
        stored = [ir.val(f"{value.name}#{n}", const_value=ir.tensor(a)) for n, a in parts.items()]
        for part in stored:
            graph.register_initializer(part)
        cast = ir.node("Cast", stored[:1], {"to": ir.DataType.INT32})
        gather = ir.node("Gather", [stored[1], *cast.outputs])
        graph.insert_before(graph[0], [cast, gather])
        value.replace_all_uses_with(gather.outputs[0])
