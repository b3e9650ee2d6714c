"""A target whose file is ONNX, with as many sizes left free as export and validation allow."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import onnx
import onnx_ir as ir

from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.tracing import FreeAxes
from quantize_tool.formats.whole_levels import TABLE_KEY
from quantize_tool.graph.kept_ranges import kept_ranges
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.lowering.layer_graph import LayerGraph
from quantize_tool.lowering.lowering import Lowered, lower
from quantize_tool.lowering.passes.constants import narrow_constants, share_constants
from quantize_tool.lowering.passes.float_products import guard_float_steps
from quantize_tool.lowering.passes.lost_nans import carry_nan
from quantize_tool.lowering.passes.table_resizing import resize_tables_by_products
from quantize_tool.lowering.ranges import has_integer_convolutions
from quantize_tool.runtime.layer_table import layer_table
from quantize_tool.runtime.reader import load_onnx, read_metadata, stored_size
from quantize_tool.support.errors import InputError, ValidationError
from quantize_tool.support.options import Option
from quantize_tool.targets import writing
from quantize_tool.targets.adjusting import Adjustment, adjusted
from quantize_tool.targets.size_checks import add_size_checks
from quantize_tool.targets.target import Draft, Target
from quantize_tool.validation.checks import ExportedFile, Validation, validate_own_nodes

#: The metadata entries that go into the file. The model's source, with its paths, does not.
_PUBLISHED = ("class_names", "preprocessing", "audio")
#: One file takes two more copies of the weights in memory to write, and external data none.
_MEASURED_FILE_LIMIT = 100_000_000
#: A fitted zero point may take another byte in each node that has it, or a constant of its own.
_ROOM_FOR_A_GRID = 32
_Result = TypeVar("_Result")
#: An entry for each layer, in a file whose nodes do not describe them.
LayerTable = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class OnnxTarget(Target):
    """The steps of an export, in their order."""

    adjustments: tuple[Adjustment, ...] = ()
    passes: tuple[Callable[[LayerGraph], None], ...] = ()
    #: Turns the steps of a LayerGraph into nodes, in place.
    write: Callable[[LayerGraph], LayerTable | None]
    #: For a target that takes one row of fixed size: completes the file's shapes.
    fix_shapes: Callable[[ir.Model], None] | None = None
    check: Callable[[ExportedFile], Validation] = validate_own_nodes
    #: The bytes that fitting may add to the file, although no width changes.
    room_to_grow: Callable[[LayerTable], int] | None = None

    def export(self, model: QuantizedModel, feed: Feed, draft: Draft) -> Validation:
        model, notes = self._adjusted(model)
        lowered, ranges = lower(model), draft.ranges or kept_ranges(model)
        if self.needs_ranges and not ranges and has_integer_convolutions(model):
            notes.append(
                "The checkpoint holds no ranges of its convolutions' outputs, so onnxruntime will "
                "run some of them in float. For int8 speed, convert the model again with "
                f"{Option('target', self.name)}."
            )

        def attempt(free: FreeAxes) -> Validation:
            draft.check_size("The file", self._write(model, lowered, feed, free, draft))
            file = load_onnx(draft.path)
            return self.check(ExportedFile(draft.path, file, model, feed, lowered.layers))

        validation, causes = _with_freest_axes(attempt, self._axis_choices(model))
        return replace(validation, notes=(*notes, *validation.notes, *causes))

    def validate(
        self, model: QuantizedModel, feed: Feed, path: Path, file: onnx.ModelProto | None = None
    ) -> Validation:
        """`file` is what `path` holds, if that has been read."""
        file = file or load_onnx(path)
        model = self.with_packing(read_metadata(file).get("packing"))._adjusted(model)[0]
        return self.check(ExportedFile(path, file, model, feed, lower(model).layers))

    def size(self, path: Path, validation: Validation) -> int:
        return stored_size(path)

    def trial_size(self, model: QuantizedModel, feed: Feed, draft: Draft, validates: bool) -> int:
        if validates:
            self.export(model, feed, draft)
        else:
            lowered = lower(model := self._adjusted(model)[0])
            _with_freest_axes(
                lambda free: self._write(model, lowered, feed, free, draft),
                self._axis_choices(model),
            )
        room = self.room_to_grow(layer_table(load_onnx(draft.path))) if self.room_to_grow else 0
        room += _ROOM_FOR_A_GRID * len(model.quantization.eval_graph.roundings.grids)
        return stored_size(draft.path) + room

    def write_to_measure(self, model: QuantizedModel, feed: Feed, draft: Draft) -> None:
        lowered = lower(model := self._adjusted(model)[0])
        onnx_model, _ = _with_freest_axes(
            lambda free: self._to_onnx(model, lowered, feed, free, draft), _free_axes(model)
        )
        writing.save(onnx_model, draft.path, draft.path.name, _MEASURED_FILE_LIMIT)

    def _adjusted(self, model: QuantizedModel) -> tuple[QuantizedModel, list[str]]:
        """The packing comes last, so that it changes no weight."""
        model, notes = adjusted(model, self.adjustments)
        model, more = self.in_packing(model)
        return model, notes + more

    def _axis_choices(self, model: QuantizedModel) -> list[FreeAxes]:
        inputs = model.quantization.interface.inputs
        return [{spec.name: [] for spec in inputs}] if self.fix_shapes else _free_axes(model)

    def _write(
        self, model: QuantizedModel, lowered: Lowered, feed: Feed, free: FreeAxes, draft: Draft
    ) -> int:
        """Write the sealed file, and return its size."""
        onnx_model = self._to_onnx(model, lowered, feed, free, draft)
        facts = model.quantization.metadata
        writing.add_metadata(
            onnx_model, {k: facts[k] for k in _PUBLISHED if facts.get(k) is not None}
        )
        files = writing.save(onnx_model, draft.path, draft.companion or draft.path.name)
        writing.seal(*files)
        return sum(file.stat().st_size for file in files)

    def _to_onnx(
        self, model: QuantizedModel, lowered: Lowered, feed: Feed, free: FreeAxes, draft: Draft
    ) -> ir.Model:
        interface, is_fixed = model.quantization.interface, not any(free.values())
        # Two rows where the batch is free, since export fixes an axis of size 1.
        feed = with_rows(feed, interface.batch_axes, 1 if is_fixed else 2)
        graph = draft.translator.layer_graph(lowered, feed, free)
        if self.needs_ranges:
            graph.ranges = draft.ranges or kept_ranges(model)
        file = graph.model
        share_constants(file.graph)
        constants = list(file.graph.initializers.values())
        for rewrite in (carry_nan, resize_tables_by_products, *self.passes, guard_float_steps):
            rewrite(graph)
        table = self.write(graph)
        has_streams = any(layer.weight.is_stream for layer in lowered.layers)
        if not self.fix_shapes:
            narrow_constants(file.graph, constants, to_16_bits=has_streams)
        add_size_checks(file.graph, list(feed), free, interface.size_limits)
        writing.tidy(file, list(feed), interface.output_names)
        if has_streams:
            writing.drop_hints(file.graph, {layer.name for layer in lowered.layers})
        writing.name_cuts(file)
        if table:
            text = json.dumps(table, separators=(",", ":"), default=lambda value: value.name)
            file.metadata_props[TABLE_KEY] = text
        if self.fix_shapes and is_fixed:
            self.fix_shapes(file)
        versions = [node.attributes.get_int("format_version", 1) for node in file.graph]
        versions += [layer.version for layer in lowered.layers if layer.weight.is_stream]
        facts = {"format_version": max(versions, default=1), "target": self.name}
        facts |= {"packing": self.packing} if self.packing else {}
        shapes = {name: list(tensor.shape) for name, tensor in feed.items()}
        writing.add_metadata(file, facts | {"example_shapes": shapes})
        return file


def _free_axes(model: QuantizedModel) -> list[FreeAxes]:
    """All the axes that may vary, and then, unless that would be useless, the batch alone."""
    specs, axes = model.quantization.interface.inputs, model.quantization.interface.batch_axes
    everything = {spec.name: list(spec.dynamic) for spec in specs}
    batch_only = {spec.name: [axes[spec.name]] if spec.name in axes else [] for spec in specs}
    has_no_other = everything == batch_only or model.quantization.interface.telling_feeds
    return [everything] if has_no_other else [everything, batch_only]


def _with_freest_axes(
    attempt: Callable[[FreeAxes], _Result], choices: Sequence[FreeAxes]
) -> tuple[_Result, list[str]]:
    """The first attempt that succeeds, and a note on each one before it."""
    causes: list[str] = []
    for free in choices[:-1]:
        try:
            return attempt(free), causes
        except (InputError, ValidationError) as error:
            # Some operators, such as adaptive pooling, export only at a fixed size.
            causes.append(f"The export with free sizes was given up: {error}")
    return attempt(choices[-1]), causes
