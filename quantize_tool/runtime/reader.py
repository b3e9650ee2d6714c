"""Read the packed layers of an exported file back as arrays."""

import json
import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from quantize_tool.errors import InputError, first_line
from quantize_tool.layers import (
    FORMAT_VERSION,
    KERNEL_DOMAIN,
    NODE_INPUTS,
    STANDARD_DOMAIN,
    PackedLayer,
)


def load_onnx(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The file's model, without its external data."""
    try:
        model = onnx.load_model_from_string(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except DecodeError as error:
        raise InputError(
            f"{path} is not an ONNX file, or is cut short. Export it again."
        ) from error
    if not model.graph.output:
        raise InputError(f"{path} holds no ONNX graph. Export it again.")
    for opset in model.opset_import:
        if opset.domain in (KERNEL_DOMAIN, STANDARD_DOMAIN) and opset.version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {opset.version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade quantize-tool."
            )
    return model


def layer_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.domain in (KERNEL_DOMAIN, STANDARD_DOMAIN)]


def read_layers(path: str | os.PathLike[str]) -> list[PackedLayer]:
    """Each packed layer of an exported file, in graph order, with its codes and scales."""
    model = load_onnx(path)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = []
    for node in layer_nodes(model):
        try:
            layers.append(_read_layer(node, stored, str(Path(path).parent)))
        except (KeyError, TypeError, ValueError, OSError, onnx.checker.ValidationError) as error:
            raise InputError(
                f"Layer {node.name} of {path} is damaged ({first_line(error)}). Export it again."
            ) from error
    return layers


def _read_layer(
    node: onnx.NodeProto, stored: dict[str, onnx.TensorProto], folder: str
) -> PackedLayer:
    parts = node.op_type.split("_")
    fields: dict[str, Any] = dict(
        zip(("kind", "encoding", "input_kind", "activation"), parts, strict=False)
    )
    roles = NODE_INPUTS[1:] if fields["kind"] == "Weight" else NODE_INPUTS
    for role, name in zip(roles, node.input, strict=False):
        if name and role not in ("x", "residual"):
            fields[role] = numpy_helper.to_array(stored[name], folder)
    for attribute in node.attribute:
        if attribute.name != "format_version":
            fields[attribute.name] = tuple(attribute.ints) or attribute.i
    return PackedLayer(node.name, has_residual=parts[-1] == "add", **fields)


def read_metadata(model: onnx.ModelProto) -> dict[str, Any]:
    """Our metadata entries, without their prefix."""
    prefix = "quantize_tool."
    ours = (entry for entry in model.metadata_props if entry.key.startswith(prefix))
    return {entry.key.removeprefix(prefix): json.loads(entry.value) for entry in ours}


def stored_files(path: str | os.PathLike[str]) -> list[Path]:
    """The file, and the external data that it refers to."""
    entries = (e for tensor in load_onnx(path).graph.initializer for e in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    return [Path(path), *(Path(path).parent / location for location in sorted(locations))]


def stored_size(path: str | os.PathLike[str]) -> int:
    return sum(file.stat().st_size for file in stored_files(path))
