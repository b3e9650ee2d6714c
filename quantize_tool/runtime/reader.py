"""Read the packed layers of an exported file back as arrays."""

import json
import os
from collections.abc import Container
from pathlib import Path
from typing import Any, get_args

import onnx

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.layers import (
    DEQUANTIZE,
    KERNEL_DOMAIN,
    NODE_INPUTS,
    ONE_SCALE_SUFFIX,
    STANDARD_DOMAIN,
    Activation,
    LayerKind,
    PackedLayer,
)
from quantize_tool.formats.levels import InputKind, PoolWindow, Quantizer, kind_with
from quantize_tool.formats.versions import KERNEL_SLOTS, is_past_the_slots, newest_version
from quantize_tool.runtime.layer_table import table_layers
from quantize_tool.runtime.library import find_library
from quantize_tool.runtime.stored_layers import checked_layer, read_array, reading_layer
from quantize_tool.support.errors import InputError

#: The fields that an `op_type` spells out, in order, and the words that each may be.
_OP_TYPE_FIELDS: dict[str, Container[str]] = {
    "kind": get_args(LayerKind),
    "encoding": CODECS,
    "input_kind": (*get_args(InputKind), "levels", "bytes"),
    "activation": get_args(Activation),
}
_ATTRIBUTES = (
    "weight_shape",
    "zero_point",
    "strides",
    "pads",
    "dilations",
    "group",
    "factors",
    "merged_rows",
)
_WEIGHTLESS = (
    "Quantize_",
    DEQUANTIZE,
    "MaxPool_",
    "ImageMean",
    "Attention",
    "LayerNorm",
    "CachedAttention",
    "RmsNorm",
    "Gate_",
)


def check_name(path: str | os.PathLike[str]) -> None:
    """Raise InputError for a path that onnxruntime cannot be given."""
    try:
        os.fspath(path).encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"onnxruntime cannot open {os.fspath(path)!a}, whose name is not UTF-8. Rename it."
        ) from error


def load_onnx(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The file's model, without its external data."""
    try:
        model = onnx.load_model_from_string(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # protobuf's DecodeError, from a package that we do not import
        raise InputError(
            f"{path} is not an ONNX file, or is cut short. Export it again."
        ) from error
    if not model.graph.output:
        raise InputError(f"{path} holds no ONNX graph. Export it again.")
    own = (KERNEL_DOMAIN, STANDARD_DOMAIN)
    versions = [opset.version for opset in model.opset_import if opset.domain in own]
    versions += [a.i for n in _own_nodes(model) for a in n.attribute if a.name == "format_version"]
    if (version := max(versions, default=0)) > newest_version():
        raise InputError(
            f"{path} has format version {version}, and this release reads up to "
            f"{newest_version()}. Upgrade quantize-tool."
        )
    return model


def layer_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Our nodes that hold weights."""
    return [node for node in _own_nodes(model) if not node.op_type.startswith(_WEIGHTLESS)]


def variant_of(node: onnx.NodeProto) -> str:
    """The node's full name of type, which the kernels' nodes of version 2 keep in an attribute."""
    return next((a.s.decode() for a in node.attribute if a.name == "variant"), node.op_type)


def _own_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.domain in (KERNEL_DOMAIN, STANDARD_DOMAIN)]


def uses_kernels(model: onnx.ModelProto) -> bool:
    """Whether the kernel library is installed, and would run some of the file's layers."""
    return bool(find_library()) and any(node.domain == KERNEL_DOMAIN for node in model.graph.node)


def kernel_notes(model: onnx.ModelProto) -> list[str]:
    """A note on the layers that were meant for the kernel library but found no slot in it."""
    names = [node.name for node in _own_nodes(model) if is_past_the_slots(node.op_type)]
    note = (
        f"The kernel library runs {KERNEL_SLOTS} variants of one type of layer in a file, and this "
        f"one has more, so these layers run at float speed: {', '.join(names)}. Use fewer widths "
        "or kinds of activations."
    )
    return [note] if names else []


def read_layers(path: str | os.PathLike[str]) -> list[PackedLayer]:
    """Each packed layer of an exported file, in graph order, with its codes and scales.

    Args:
        path: The exported file.

    Example:
        >>> [layer.name for layer in qt.read_layers("model.onnx")]
        ['0', '2', '4']
    """
    return layers_in(load_onnx(path), Path(path))


def layers_in(model: onnx.ModelProto, path: Path) -> list[PackedLayer]:
    """`read_layers` for a file that has been read."""
    has_other_nodes = {node.domain for node in model.graph.node} - {
        "",
        KERNEL_DOMAIN,
        STANDARD_DOMAIN,
    }
    if (
        has_other_nodes
        and not layer_nodes(model)
        and (target := read_metadata(model).get("target"))
    ):
        raise InputError(
            f"{path} is a {target} file, whose weights are not packed. Give a portable one."
        )
    if listed := table_layers(model, path):
        return listed
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = []
    for node in layer_nodes(model):
        with reading_layer(node.name, path):
            layers += _read_layer(node, stored, path).parts()
    return layers


def _read_layer(
    node: onnx.NodeProto, stored: dict[str, onnx.TensorProto], path: Path
) -> PackedLayer:
    words = variant_of(node).replace(ONE_SCALE_SUFFIX, "").split("_")
    fields: dict[str, Any] = dict(zip(_OP_TYPE_FIELDS, words, strict=False))
    if any(word not in _OP_TYPE_FIELDS[field] for field, word in fields.items()):
        raise ValueError(f"{variant_of(node)} is no layer type")
    roles = NODE_INPUTS[1:] if fields["kind"] == "Weight" else (*NODE_INPUTS, "output")
    for role, name in zip(roles, node.input, strict=False):
        if name and role not in ("x", "residual"):
            fields[role] = read_array(stored[name], path)
    attributes: dict[str, Any] = {a.name: tuple(a.ints) or a.i for a in node.attribute}
    fields |= {name: attributes[name] for name in _ATTRIBUTES if name in attributes}
    merges = (name for a in node.attribute if a.name == "merges" for name in a.strings)
    fields["merges"] = tuple(name.decode() for name in merges)
    if fields.get("input_kind") in ("levels", "bytes"):
        fields |= _level_fields(words[4:], attributes, fields)
    scales = {a.name: a.f for a in node.attribute}
    for part in ("residual", "sum"):
        if f"{part}_scale" in scales or (part == "residual" and "addint8" in words):
            fields[f"{part}_scale"] = scales[f"{part}_scale"]
            fields[f"{part}_zero_point"] = attributes[f"{part}_zero_point"]
    return checked_layer(name=node.name, has_residual=bool({"add", "addint8"} & {*words}), **fields)


def _level_fields(
    ending: list[str], attributes: dict[str, Any], fields: dict[str, Any]
) -> dict[str, Any]:
    found: dict[str, Any] = {"takes_levels": True, "gives_floats": "float" in ending}
    is_bytes = fields["input_kind"] == "bytes"
    found["input_kind"] = kind_with(attributes["input_levels"], is_bytes)
    if "pool" in ending:
        window = (attributes[name] for name in PoolWindow.__dataclass_fields__)
        found["pooling"] = PoolWindow(*window)
    if {"rounded", "compared", "bytes"} & {*ending}:
        rule = {"thresholds" if "compared" in ending else "scale": fields["output"]}
        kind = kind_with(attributes["output_levels"], is_bytes)
        found["output"] = Quantizer(kind, attributes["output_zero_point"], **rule)
    return found


def read_metadata(model: onnx.ModelProto) -> dict[str, Any]:
    """Our metadata entries, without their prefix."""
    prefix = "quantize_tool."
    own = (entry for entry in model.metadata_props if entry.key.startswith(prefix))
    try:
        return {entry.key.removeprefix(prefix): json.loads(entry.value) for entry in own}
    except ValueError as error:
        raise InputError(f"The file's metadata is damaged ({error}). Export it again.") from error


def read_input_shapes(model: onnx.ModelProto) -> dict[str, list[int | str]]:
    """Each input's shape, with a name in place of a size that may vary."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return {
        value.name: [
            size.dim_value if size.HasField("dim_value") else size.dim_param or "any"
            for size in value.type.tensor_type.shape.dim
        ]
        for value in model.graph.input
        if value.name not in constants
    }


def stored_files(path: str | os.PathLike[str]) -> list[Path]:
    """The file, and the external data that it refers to."""
    entries = (e for tensor in load_onnx(path).graph.initializer for e in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    return [Path(path), *(Path(path).parent / name for name in names)]


def stored_size(path: str | os.PathLike[str]) -> int:
    """The bytes on disk, external data included."""
    files = stored_files(path)
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(
            f"{path} keeps its weights in {missing[0]}, which is missing. Copy it too."
        )
    return sum(file.stat().st_size for file in files)
