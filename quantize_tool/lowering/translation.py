"""Translate a lowered graph's standard operators with the PyTorch exporter, once for each graph."""

import copy
import difflib
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn

from quantize_tool.capture.nodes import op_name, source_line
from quantize_tool.capture.signature import Feed, resize
from quantize_tool.capture.tracing import FreeAxes, dynamic_shapes, quiet_export
from quantize_tool.formats.layers import OPSET
from quantize_tool.lowering.complex_values import with_complex_steps_split
from quantize_tool.lowering.layer_graph import LayerGraph
from quantize_tool.lowering.lowering import Lowered
from quantize_tool.lowering.optimizing import optimized
from quantize_tool.lowering.passes.softmax_guards import simplify_softmax_guards
from quantize_tool.support.errors import InputError, first_line


class _Variadic(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *tensors: Tensor) -> Any:
        return self.module(*tensors)


def _exportable(tensor: Tensor, free: Sequence[int]) -> Tensor:
    """Export fixes an axis of size 1, and marks the tensor that it is given."""
    for axis in free:
        tensor = resize(tensor, axis, max(2, tensor.shape[axis]))
    return tensor.clone()


def _name_batch(model: ir.Model, batch_axes: Sequence[int | None]) -> None:
    """The exporter names a size anew for each input, unless some operator ties the two."""
    graph = model.graph
    sizes = [
        value.shape[axis]
        for value, axis in zip(graph.inputs, batch_axes, strict=True)
        if value.shape is not None and axis is not None
    ]
    symbols = [size for size in sizes if not isinstance(size, int)]
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(["batch" if size in symbols else size for size in value.shape])


def _place_of(message: str, module: nn.Module) -> str:
    """The user's line for an operator that the message names, perhaps as one of its steps."""
    named = re.search(r"op='\w+\.(\w+)'", message)
    if named is None or not isinstance(module, fx.GraphModule):
        return ""
    nodes = {op_name(node): node for node in reversed(module.graph.nodes)}
    close = difflib.get_close_matches(named[1], nodes, 1, cutoff=0.7)
    return f" ({close[0]}{source_line(nodes[close[0]])})" if close else ""


@contextmanager
def _exporting(lowered: Lowered) -> Iterator[None]:
    try:
        with quiet_export(), torch.no_grad():
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(
            f"The model cannot be written as ONNX{_place_of(str(cause), lowered.module)}: "
            f"{first_line(cause)} Replace that operator with ones that torch.onnx supports."
        ) from error


def translate(lowered: Lowered, feed: Feed, free: FreeAxes) -> ir.Model:
    """The graph in ONNX, not yet optimised, so that no tensor's values have shaped it."""
    tensors = tuple(_exportable(tensor, free[name]) for name, tensor in feed.items())
    with _exporting(lowered):
        program = torch.export.export(
            _Variadic(lowered.module).eval(), tensors, dynamic_shapes=dynamic_shapes(feed, free)
        )
        program = with_complex_steps_split(program)
        exported = torch.onnx.export(
            program, opset_version=OPSET, dynamo=True, verbose=False, optimize=False
        )
    assert exported is not None
    return exported.model


def _layout(tensor: Tensor) -> Hashable:
    return tensor.dtype, tuple(tensor.shape), tensor.stride()


class _Template:
    """A translation without its tensors, which any model of the same graph can fill."""

    def __init__(self, model: ir.Model, tensors: Sequence[Tensor]) -> None:
        numbers = {(x.data_ptr(), _layout(x)): number for number, x in enumerate(tensors)}
        #: By the name of an initializer, the number of its tensor.
        self._numbers: dict[str, int] = {}
        for name, value in model.graph.initializers.items():
            raw = getattr(held := value.const_value, "raw", None)
            if held is None or not isinstance(raw, Tensor):
                continue
            if (key := (raw.data_ptr(), _layout(raw))) in numbers:
                self._numbers[name], shape = numbers[key], ir.Shape(raw.shape)
                value.const_value = ir.ExternalTensor("-", 0, 0, held.dtype, shape=shape, name=name)
        #: False if the exporter has copied or merged a tensor, whose values then stay in the graph.
        self.is_reusable = len(set(self._numbers.values())) == len(tensors)
        # As a message, since the exporter's own nodes keep the PyTorch model alive.
        self._proto = ir.to_proto(model)

    def filled(self, tensors: Sequence[Tensor]) -> ir.Model:
        # A copy, since renaming a constant writes to its message.
        model = ir.from_proto(copy.deepcopy(self._proto))
        for name, number in self._numbers.items():
            model.graph.initializers[name].const_value = ir.tensor(tensors[number], name=name)
        return model


class Translator:
    """Keeps its translations, so that a model with the same graph only swaps its weights in.

    A quantized layer is a marker in that graph, so another width or another fit is the same graph.
    """

    def __init__(self) -> None:
        #: Or the message with which the exporter refused the graph.
        self._templates: dict[Hashable, _Template | str] = {}

    def layer_graph(self, lowered: Lowered, feed: Feed, free: FreeAxes) -> LayerGraph:
        """The graph that every target starts from, for inputs like `feed`."""
        tensors = [torch.view_as_real(x) if x.is_complex() else x for x in lowered.tensors]
        inputs = ((x.dtype, tuple(x.shape), tuple(free[name])) for name, x in feed.items())
        key = lowered.module.code, lowered.settings, (*inputs,), (*map(_layout, tensors),)
        template = self._templates.get(key)
        if isinstance(template, str):
            raise InputError(template)
        if template is None or not template.is_reusable:
            try:
                template = self._templates[key] = _Template(translate(lowered, feed, free), tensors)
            except InputError as error:
                self._templates[key] = str(error)
                raise
        with _exporting(lowered):
            model = optimized(template.filled(tensors))
        _name_batch(model, [lowered.batch_axes.get(name) for name in feed])
        simplify_softmax_guards(model.graph)
        return LayerGraph(model, lowered)
