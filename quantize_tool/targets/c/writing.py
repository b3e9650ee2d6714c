"""Write a lowered model as the text of a C source and its header."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common

from quantize_tool.capture.signature import Feed
from quantize_tool.lowering.lowering import Lowered
from quantize_tool.lowering.translation import Translator
from quantize_tool.targets.c.arena import plan_arena
from quantize_tool.targets.c.building import build
from quantize_tool.targets.c.fusion import optimize
from quantize_tool.targets.c.header import print_header
from quantize_tool.targets.c.interface import CInterface, Port
from quantize_tool.targets.c.names import parameters_for, prefix_for
from quantize_tool.targets.c.places import describe
from quantize_tool.targets.c.program import Program
from quantize_tool.targets.c.source import print_source
from quantize_tool.targets.c.tensors import Buffer, Tensor
from quantize_tool.targets.c.whole_numbers import exact_values, takes_64_bits


@dataclass(frozen=True)
class CSource:
    source: str
    header: str
    interface: CInterface
    #: The constants on a 32-bit processor, and the arena.
    flash_bytes: int
    ram_bytes: int


def to_c(
    lowered: Lowered,
    feed: Feed,
    output_names: Sequence[str],
    path: Path,
    metadata: Mapping[str, Any],
    header_name: str | None,
    translator: Translator,
) -> CSource:
    """For inputs of exactly the shapes in `feed`. `path` names the function and the header."""
    graph = translator.layer_graph(lowered, feed, {name: [] for name in feed})
    onnx_ir.passes.common.RemoveUnusedNodesPass()(model := graph.model)
    exact = exact_values(model.graph)
    wide = [takes_64_bits(graph, x, exact) for x in model.graph.inputs]
    inputs = _ports("input", list(feed), [x.shape for x in feed.values()], model.graph.inputs, wide)
    program, results = build(
        graph, list(map(tensor_of, inputs)), exact, partial(describe, graph, lowered.module)
    )
    wide = [any(wide) and y.buffer.element == "int64_t" for y in results]
    outputs = _ports("output", output_names, [y.shape for y in results], model.graph.outputs, wide)
    ports = dict(zip(outputs, results, strict=True))
    return print_program(program, inputs, ports, path, metadata, header_name)


def print_program(
    program: Program,
    inputs: Sequence[Port],
    outputs: Mapping[Port, Tensor],
    path: Path,
    metadata: Mapping[str, Any],
    header_name: str | None = None,
) -> CSource:
    """`outputs` gives the tensor that goes to each port."""
    for port, result in outputs.items():
        program.copy(result, tensor_of(port))
    calls = optimize(program.operations)
    arena, prefix = plan_arena(calls), prefix_for(path.stem)
    interface = CInterface(f"{prefix}_run", inputs, list(outputs), program.observations)
    source, flash = print_source(calls, arena, interface, header_name or f"{path.stem}.h")
    header = print_header(interface, prefix, flash, 4 * arena.words, metadata)
    return CSource(source, header, interface, flash, 4 * arena.words)


def _ports(
    role: str,
    names: Sequence[str],
    shapes: Sequence[Sequence[int]],
    values: Sequence[ir.Value],
    wide: Sequence[bool],
) -> list[Port]:
    floats = [not value.dtype or value.dtype.is_floating_point() for value in values]
    return [
        Port(name, parameter, tuple(shape), holds_floats, "int64_t" if is_wide else "float")
        for name, parameter, shape, holds_floats, is_wide in zip(
            names, parameters_for(role, names), shapes, floats, wide, strict=True
        )
    ]


def tensor_of(port: Port) -> Tensor:
    return Tensor.dense(Buffer(port.size, port.element, parameter=port.parameter), port.shape)
