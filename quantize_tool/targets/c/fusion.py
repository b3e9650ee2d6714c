"""Rewrite a program so that fewer and smaller tensors are ever stored."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from quantize_tool.targets.c.calls import CCall, Map, Operation
from quantize_tool.targets.c.layers import Layer
from quantize_tool.targets.c.pooling import Pool, Pooling
from quantize_tool.targets.c.quantized import ToLevels
from quantize_tool.targets.c.recurrent import Recurrence
from quantize_tool.targets.c.tensors import Buffer, Tensor


def optimize(operations: Sequence[Operation]) -> list[CCall]:
    """The calls that compute what the operations write to the caller's buffers."""
    calls = _needed(operations)
    readers: dict[Buffer, list[Operation]] = defaultdict(list)
    for operation, call in calls.items():
        for buffer in {tensor.buffer for tensor in call.operands}:
            readers[buffer].append(operation)
    gone: set[Operation] = set()
    for operation in calls:
        if isinstance(operation, Layer):
            while len(found := readers[operation.y.buffer]) == 1 and _fuse(operation, found[0]):
                gone.add(found[0])
            gone.update(_fuse_quantizer(operation, found))
        elif isinstance(operation, Recurrence):
            _drop_unread_steps(operation, [calls[other] for other in readers[operation.y.buffer]])
        elif isinstance(operation, Map) and _write_output_directly(operation):
            gone.add(operation)
    return list(_needed([operation for operation in calls if operation not in gone]).values())


def _needed(operations: Sequence[Operation]) -> dict[Operation, CCall]:
    """Without the operations and the optional results that nothing reads."""
    read: set[Buffer] = set()
    needed = []
    for operation in reversed(operations):
        call = operation.call()
        unread = [y for y in call.results if y.buffer.is_in_arena and y.buffer not in read]
        if call.results and len(unread) == len(call.results):
            continue
        dropped = [y for y in call.optional if y in unread]
        arguments = [None if isinstance(a, Tensor) and a in dropped else a for a in call.arguments]
        results = [y for y in call.results if y not in dropped]
        call = replace(call, arguments=arguments, results=results)
        read.update(tensor.buffer for tensor in call.tensors)
        needed.append((operation, call))
    return dict(reversed(needed))


def _fuse(layer: Layer, reader: Operation) -> bool:
    """Let the layer do the work of the only reader of its floats, if it can."""
    if isinstance(reader, Map):
        return _fuse_activation(layer, reader)
    if isinstance(reader, Pool) and (pooling := _pooling_for(layer, reader)):
        layer.pooling, layer.y = pooling, reader.y
        return True
    return False


def _fuse_activation(layer: Layer, reader: Map) -> bool:
    x, *others = reader.operands
    constants = [
        float(other.buffer.values[other.offset])
        for other in others
        if other.buffer.values is not None and not any(other.strides)
    ]
    # These rise with their input, so they may as well come before a maximum.
    commutes = not layer.pooling or (
        not layer.pooling.counted and reader.function in ("qt_relu", "qt_clip")
    )
    is_function = reader.function != "qt_copy" and len(constants) == len(others)
    if layer.activation or not (commutes and is_function and x.lies_like(reader.y)):
        return False
    layer.activation, layer.constants = reader.function, tuple(constants)
    layer.y = replace(layer.y, buffer=reader.y.buffer)
    return True


def _pooling_for(layer: Layer, reader: Pool) -> Pooling | None:
    """The pooling as the layer would do it. Windows that overlap would repeat its work."""
    pooling, (images, channels, height, width) = reader.pooling, layer.y.shape
    if layer.pooling:
        return None
    is_mean = pooling.counted is not None
    if pooling == Pooling.over_all(1, height * width, is_mean):
        flat = layer.y.reshaped((images, channels, 1, height * width))
        return Pooling.over_all(height, width, is_mean) if reader.x == flat else None
    is_tiling = all(
        window.dilation == 1 and (window.outputs == 1 or window.taps <= window.stride)
        for window in (pooling.rows, pooling.columns)
    )
    return pooling if is_tiling and reader.x == layer.y else None


def _fuse_quantizer(layer: Layer, readers: Sequence[Operation]) -> Collection[Operation]:
    """Let the layer give the levels of one reader, which is returned."""
    for reader in readers:
        if isinstance(reader, ToLevels) and reader.x.lies_like(reader.y):
            has_same_channels = reader.x.shape[-1] == layer.y.shape[1]
            if reader.quantizer.rule == "rounded" or has_same_channels:
                layer.quantizer, layer.levels = reader.struct(), reader.y
                return [reader]
    return []


def _drop_unread_steps(recurrence: Recurrence, readers: Sequence[CCall]) -> None:
    """Most classifiers read only the last step."""
    buffer, step = recurrence.y.buffer, recurrence.y.strides[0]
    starts = [x.extent.start for call in readers for x in call.operands if x.buffer is buffer]
    if starts and step:
        recurrence.first_kept = min(starts) // step
        buffer.start = recurrence.first_kept * step


def _write_output_directly(copy: Map) -> bool:
    """Move a buffer out of the arena, if this only copies it to the caller."""
    x, y = copy.operands[0], copy.y
    if (
        copy.function == "qt_copy"
        and y.buffer.parameter
        and x.buffer.is_in_arena
        and x.lies_like(y)
    ):
        x.buffer.parameter = y.buffer.parameter
        return True
    return False
