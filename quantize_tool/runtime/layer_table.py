"""The layers of a `standard` file, which has no nodes of ours and lists them in its metadata."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.codecs.codec import Bytes, Codes
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.whole_levels import LEVEL_STEPS, TABLE_KEY
from quantize_tool.runtime.stored_layers import checked_layer, read_array, reading_layer
from quantize_tool.support.errors import InputError

_NOT_FIELDS = ("arrays", "input", "rounds_output", "in_stream")


def layer_table(model: onnx.ModelProto) -> list[dict[str, Any]]:
    """The entry of each layer in a `standard` file; none for any other file."""
    text = next((entry.value for entry in model.metadata_props if entry.key == TABLE_KEY), "[]")
    try:
        return list(json.loads(text))
    except (ValueError, TypeError) as error:
        raise InputError(f"The file's metadata is damaged ({error}). Export it again.") from error


def table_layers(model: onnx.ModelProto, path: Path) -> list[PackedLayer]:
    """Each layer as the file at `path` holds it, from the arrays that its graph reads."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    layers, streams = [], dict[tuple[str, int], Codes]()
    for entry in layer_table(model):
        with reading_layer(entry.get("name"), path):
            arrays = {role: read_array(stored[n], path) for role, n in entry["arrays"].items()}
            if "in_stream" in entry:
                arrays["packed"] = _own_stream(entry, arrays["packed"], streams)
            layers.append(_layer(entry, arrays))
    return layers


def _own_stream(
    entry: dict[str, Any], shared: Bytes, streams: dict[tuple[str, int], Codes]
) -> Bytes:
    """The layer's part of a stream, as a stream. `streams` keeps the codes of those read."""
    codec, (first, total) = CODECS[entry["encoding"]], entry["in_stream"]
    if (size := math.prod(entry["weight_shape"])) == total:
        return shared
    if (key := (entry["arrays"]["packed"], total)) not in streams:
        streams[key] = codec.unpack(shared, 1, total)
    return codec.pack(streams[key][:, first : first + size])


def _layer(entry: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> PackedLayer:
    fields: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in entry.items()
        if key not in _NOT_FIELDS
    }
    arrays["packed"] = arrays["packed"].view(np.uint8)
    if "step" in arrays:
        codes = CODECS[fields["encoding"]].levels
        alphabets = arrays.pop("alphabets", np.array([codes]))
        # A stream's alphabets end at its largest code.
        top = alphabets.shape[1] // 2 if "in_stream" in entry else codes[-1]
        values = alphabets - 128.0 * (alphabets.dtype == np.uint8)
        values, step = values[arrays.pop("choice", np.zeros(1, int)).ravel()], arrays.pop("step")
        ends = values[:, -1] / top, values[:, 0] / -top
        if "factors" in fields:  # The ends of such an alphabet may be cut off.
            middle = alphabets.shape[1] // 2
            ends = values[:, middle + alphabets.shape[1] % 2], -values[:, middle - 1]
        arrays["positive_scale"], arrays["negative_scale"] = ((step * x).astype("f4") for x in ends)
    for role in ("positive_scale", "negative_scale"):
        arrays[role] = arrays[role].ravel()
    if "thresholds" in arrays:
        arrays["input_scale"] = np.asarray(arrays["input_scale"] * np.float32(LEVEL_STEPS))
    fields |= arrays
    return checked_layer(**fields)
