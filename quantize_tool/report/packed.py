"""The layers of an exported file, as `inspect` lists them. This needs no torch."""

from pathlib import Path
from typing import Any

import numpy as np

from quantize_tool.runtime.reader import load_onnx, read_layers, read_metadata, stored_size
from quantize_tool.support.errors import InputError


def describe_file(path: Path) -> dict[str, Any]:
    metadata = read_metadata(load_onnx(path))
    if not metadata:
        raise InputError(
            f"{path} was not written by quantize-tool. Give the PyTorch model instead."
        )
    layers = [
        {
            "name": layer.name,
            "node": layer.op_type,
            "shape": list(layer.weight_shape),
            "zeros": float(np.mean(layer.codes == 0)),
            "bytes": layer.packed.nbytes,
        }
        for layer in read_layers(path)
    ]
    return {"layers": layers, "file_bytes": stored_size(path), **metadata}
