"""Write a lowered model as an ONNX file of one target."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common

from quantize_tool.capture.signature import Feed
from quantize_tool.capture.tracing import FreeAxes
from quantize_tool.formats.whole_levels import TABLE_KEY
from quantize_tool.lowering.layer_graph import LayerGraph
from quantize_tool.lowering.lowering import Lowered
from quantize_tool.lowering.passes.attention import simplify_softmax_guards
from quantize_tool.lowering.passes.constants import narrow_constants, share_constants
from quantize_tool.lowering.ranges import Ranges
from quantize_tool.lowering.translation import translate
from quantize_tool.support.errors import InputError
from quantize_tool.targets import adjusting, ort, portable, qonnx, standard
from quantize_tool.targets.adjusting import Adjustment
from quantize_tool.targets.functions import IR_VERSION
from quantize_tool.targets.size_checks import add_size_checks


@dataclass(frozen=True)
class Target:
    """A kind of file."""

    name: str
    #: Turns the steps of a LayerGraph into nodes, in place. It may return a table of the layers.
    write: Callable[..., object]
    #: Changes the model, for the time of the export, to what the target can hold.
    adjust: Adjustment | None = None
    #: Whether `write` also takes the ranges of the convolutions' outputs.
    needs_ranges: bool = False
    #: For a target that takes one row of fixed size: completes the file's shapes.
    fix_shapes: Callable[[ir.Model], None] | None = None
    #: Whether the user gets a C source and its header in place of the ONNX file.
    is_source: bool = False

    @property
    def suffix(self) -> str:
        return ".c" if self.is_source else ".onnx"


TARGETS = {
    target.name: target
    for target in (
        Target("portable", portable.write),
        Target("ort", ort.write),
        Target("standard", standard.write, adjusting.for_int8_kernels, needs_ranges=True),
        Target("qonnx", qonnx.write, adjusting.for_single_scales, fix_shapes=qonnx.fix_shapes),
        # targets/c writes the source. This is the ONNX file that computes the same.
        Target("c", portable.write, is_source=True),
    )
}
#: Protobuf cannot hold more than 2 GiB, and the graph needs some of that.
SINGLE_FILE_LIMIT = 2_000_000_000


def check_target(target: str) -> Target:
    if target not in TARGETS:
        raise InputError(f"Unknown target '{target}'. Choose from {', '.join(TARGETS)}.")
    return TARGETS[target]


def to_onnx(
    lowered: Lowered,
    feed: Feed,
    free: FreeAxes,
    output_names: Sequence[str],
    target: Target,
    metadata: Mapping[str, Any],
    ranges: Ranges,
) -> ir.Model:
    model = translate(lowered, feed, free)
    simplify_softmax_guards(model.graph)
    share_constants(model.graph)
    graph, constants = LayerGraph(model, lowered), list(model.graph.initializers.values())
    table = target.write(graph, ranges) if target.needs_ranges else target.write(graph)
    if not target.fix_shapes:
        narrow_constants(model.graph, constants)
    add_size_checks(model.graph, list(feed), free, lowered.size_limits)
    _tidy(model, list(feed), output_names)
    if table:
        text = json.dumps(table, separators=(",", ":"), default=lambda value: value.name)
        model.metadata_props[TABLE_KEY] = text
    if target.fix_shapes and not any(free.values()):
        target.fix_shapes(model)
    shapes = {name: list(tensor.shape) for name, tensor in feed.items()}
    version = max((node.attributes.get_int("format_version", 1) for node in model.graph), default=1)
    facts = {"format_version": version, "target": target.name, "example_shapes": shapes}
    for key, value in {**facts, **metadata}.items():
        model.metadata_props[f"quantize_tool.{key}"] = json.dumps(value)
    return model


def _tidy(model: ir.Model, input_names: Sequence[str], output_names: Sequence[str]) -> None:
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


def _rename_sizes(value: ir.Value, symbols: dict[str, str]) -> None:
    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        if size.value is None:
            return None
        return symbols.setdefault(size.value, f"size{len(symbols)}")

    if value.shape is not None:
        value.shape = ir.Shape([renamed(size) for size in value.shape])


def save(model: ir.Model, draft: Path, name: str, limit: int | None = None) -> None:
    """One file where it fits. Else the tensors go beside it, in a file named after `name`.

    The model gives up its tensors: onnxscript's rewrite rules keep the last graph that they saw.
    """
    tensors = [value.const_value for value in model.graph.initializers.values()]
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    data = None if size <= (limit or SINGLE_FILE_LIMIT) else data_file_name(model, name)
    ir.save(model, draft, format="protobuf", external_data=data)
    for value in model.graph.initializers.values():
        value.const_value = None


def data_file_name(model: ir.Model, name: str) -> str:
    """Named by content, so that writing it never damages the data of an earlier export."""
    digest = hashlib.sha256()
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            digest.update(value.const_value.tobytes())
    return f"{name}.{digest.hexdigest()[:8]}.data"
