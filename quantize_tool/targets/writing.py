"""Finish an ONNX model and put it on disk."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnx_ir.passes.common

from quantize_tool.support import seals
from quantize_tool.targets.functions import IR_VERSION

#: Protobuf cannot hold more than 2 GiB, and the graph needs some of that.
SINGLE_FILE_LIMIT = 2_000_000_000
SEAL_KEY = "quantize_tool.seal"


def add_metadata(model: ir.Model, facts: Mapping[str, Any]) -> None:
    for key, value in facts.items():
        model.metadata_props[f"quantize_tool.{key}"] = json.dumps(value)


def tidy(model: ir.Model, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    """Short names and no notes: the exporter's hold stack traces with the user's paths."""
    graph = model.graph
    onnx_ir.passes.common.RemoveUnusedNodesPass()(model)
    onnx_ir.passes.common.OutputFixPass()(model)
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(model)
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "quantize-tool", ""
    values = [*graph.inputs, *graph.initializers.values()]
    values += [value for node in graph.all_nodes() for value in node.outputs if value.name != ""]
    symbols = {"batch": "batch"}
    for number, value in enumerate(values):
        value.name = f"_{number}"
        value.metadata_props.clear()
        value.doc_string = None
        producer = value.producer()
        # onnxruntime infers the rest, but cannot see through a node that a kernel runs.
        if value.is_graph_input() or value.is_graph_output() or (producer and producer.domain):
            _rename_sizes(value, symbols)
        elif producer is not None:
            value.type = value.shape = None
    for value, name in zip(graph.inputs, input_names, strict=True):
        value.name = name
    for value, name in zip(graph.outputs, output_names, strict=True):
        value.name = f"{name}_output" if name in input_names else name


def drop_hints(graph: ir.Graph, layers: Container[str | None]) -> None:
    """Leave out what no runtime needs: numbers as names of operators, and initializers' types."""
    for node in graph.all_nodes():
        if (
            not node.domain
            and node.name not in layers
            and re.fullmatch(r"[n#]\d+", node.name or "")
        ):
            node.name = None
    for value in graph.initializers.values():
        value.type = value.shape = None


def name_cuts(model: ir.Model) -> None:
    """onnxruntime 1.20 fuses the cuts of one value under the first's name, which must be unique."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        cuts = [node for node in graph.all_nodes() if node.op_type in ("Slice", "Gather")]
        counts = Counter(node.inputs[0] for node in cuts)
        for number, node in enumerate(cuts):
            # A function may be given one value for several of its inputs.
            if not node.name and (counts[node.inputs[0]] > 1 or node.inputs[0] in graph.inputs):
                node.name = f"cut{number}"


def _rename_sizes(value: ir.Value, symbols: dict[str, str]) -> None:
    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        if size.value is None:
            return None
        return symbols.setdefault(size.value, f"size{len(symbols)}")

    if value.shape is not None:
        value.shape = ir.Shape([renamed(size) for size in value.shape])


def save(model: ir.Model, draft: Path, name: str, limit: int | None = None) -> list[Path]:
    """Write one file where it fits, and else the tensors beside it, named after `name`.

    The model gives up its tensors: onnxscript's rewrite rules keep the last graph that they saw.
    """
    tensors = [value.const_value for value in model.graph.initializers.values()]
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    data = None if size <= (limit or SINGLE_FILE_LIMIT) else _data_file_name(model, name)
    ir.save(model, draft, format="protobuf", external_data=data)
    for value in model.graph.initializers.values():
        value.const_value = None
    return [draft, draft.with_name(data)] if data else [draft]


def _data_file_name(model: ir.Model, name: str) -> str:
    """Named by content, so that writing it never damages the data of an earlier export."""
    digest = hashlib.sha256()
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            digest.update(value.const_value.tobytes())
    return f"{name}.{digest.hexdigest()[:8]}.data"


def seal(path: Path, *data_files: Path) -> None:
    """Protobuf joins a field that follows a message to it, so the seal comes last in the file."""
    entry = onnx.StringStringEntryProto(key=SEAL_KEY, value=json.dumps(seals.BLANK))
    ending = onnx.ModelProto(metadata_props=[entry]).SerializeToString()
    for file in (path, *data_files):
        with file.open("ab") as stream:
            stream.write(ending if file == path else seals.BLANK.encode())
        seals.seal(file)
