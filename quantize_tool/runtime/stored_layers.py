"""Build a layer from what a file holds of it, whether in a node or in a table."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import INPUT_LEVELS
from quantize_tool.formats.packed_weight import PackedWeight
from quantize_tool.support.errors import InputError, first_line


def read_array(tensor: onnx.TensorProto, path: Path) -> NDArray[Any]:
    """An initializer of the file at `path`. Floats of 16 bits come as float32."""
    # Reading external data fills the tensor in, and the model would then hold it twice.
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    array = numpy_helper.to_array(copy, str(path.parent))
    if tensor.data_type == onnx.TensorProto.BFLOAT16:  # NumPy has no such type of its own.
        return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32) if array.dtype == np.float16 else array


@contextmanager
def reading_layer(name: object, path: Path) -> Iterator[None]:
    """Turn whatever a damaged layer raises into an InputError."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OSError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"Layer {name} of {path} is damaged ({first_line(error)}). Export it again."
        ) from error


def checked_layer(*, encoding: str, weight_shape: tuple[int, ...], **fields: Any) -> PackedLayer:
    """The layer with the fields that docs/formats.md names. Raises ValueError for a wrong array."""
    stored = (fields.pop(role) for role in ("packed", "positive_scale", "negative_scale"))
    layer = PackedLayer(weight=PackedWeight(CODECS[encoding], weight_shape, *stored), **fields)
    shapes: dict[str, tuple[int, ...]] = {"packed": layer.packed.shape, "input_scale": ()}
    if layer.thresholds is not None:
        edges = len(INPUT_LEVELS[layer.input_kind]) - 1
        shapes["thresholds"] = (edges, weight_shape[1] * layer.group)
    arrays = layer.stored_arrays()
    if layer.output:
        rows, arrays["output"] = len(INPUT_LEVELS[layer.output.kind]) - 1, layer.output.array
        shapes["output"] = (rows, weight_shape[0]) if layer.output.rule == "compared" else ()
    for role, array in arrays.items():
        dtype = np.uint8 if role == "packed" else np.float32
        if array.shape != shapes.get(role, weight_shape[:1]) or array.dtype != dtype:
            raise ValueError(f"`{role}` is {array.dtype} {list(array.shape)}")
    parts, expected = layer.merged_rows, (len(layer.merges), weight_shape[0])
    if parts and ((len(parts), sum(parts)) != expected or min(parts) < 1):
        raise ValueError(f"`merged_rows` is {list(parts)}")
    layer.weight.check()
    return layer
