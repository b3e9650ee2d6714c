"""Run a model on many batches, a stretch of its graph at a time."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from quantize_tool.capture.signature import Feed
from quantize_tool.graph.model import QuantizedModel, graph_of
from quantize_tool.graph.quantizer_nodes import quantize_weight
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import Walk
from quantize_tool.support.errors import first_line
from quantize_tool.support.files import WriteError

#: Paused batches beyond this many bytes wait on disk, so that memory does not grow with the rows.
MEMORY_BYTES = 1 << 28
#: Batches share files of this size, since a process may hold only so many open.
_SPILL_FILE_BYTES = 1 << 28


class _SpillFile:
    """A file without a name, which is gone once nothing refers to it, or the process ends."""

    def __init__(self) -> None:
        self.stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.stream.close)


class _Shelf:
    """Each paused batch's values, by node name."""

    def __init__(self) -> None:
        self._spilled: dict[int, tuple[_SpillFile, int]] = {}
        self._held: dict[int, tuple[int, dict[str, Any]]] = {}

    def put(self, number: int, values: dict[str, Any]) -> None:
        size = sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
        if size + sum(held for held, _ in self._held.values()) <= MEMORY_BYTES:
            self._held[number] = size, values
            return
        try:
            file = next((file for file, _ in reversed(self._spilled.values())), None)
            if file is None or file.stream.seek(0, os.SEEK_END) >= _SPILL_FILE_BYTES:
                file = _SpillFile()
            self._spilled[number] = file, file.stream.tell()
            # The older format computes no checksums. Either keeps views of one tensor as views.
            torch.save(values, file.stream, _use_new_zipfile_serialization=False)
        except (OSError, RuntimeError) as error:
            raise WriteError(
                f"The fit ran out of room in {tempfile.gettempdir()} ({first_line(error)}). Set "
                "TMPDIR to a folder with more, or give fewer rows."
            ) from error

    def take(self, number: int) -> dict[str, Any]:
        if number in self._held:
            return self._held.pop(number)[1]
        file, start = self._spilled.pop(number)
        file.stream.seek(start)
        values: dict[str, Any] = torch.load(file.stream, weights_only=True)
        return values


class PausedWalks:
    """One model's walks of many batches. `order` lists the graph's steps, in any valid order."""

    def __init__(self, model: QuantizedModel, order: Sequence[fx.Node]) -> None:
        self._walk, self._runner, self._shelf = Walk(model, {}), Runner(model), _Shelf()
        trace, specs = graph_of(model).trace, model.quantization.interface.inputs
        self._inputs = {
            spec.name: node for spec, node in zip(specs, trace.input_nodes, strict=True)
        }
        self._state = {n: v for n, v in self._walk.values.items() if n not in trace.input_nodes}
        self._order = [node for node in order if node not in self._walk.lazy]
        self._place = {node: place for place, node in enumerate(self._order)}
        self.nodes = {node.name: node for node in trace.module.graph.nodes}
        self._sources = {node: self._sources_of(node) for node in self._order}
        self._last_user = {source: node for node in self._order for source in self._sources[node]}
        self._cursors: list[int] = []

    def _sources_of(self, node: fx.Node) -> set[fx.Node]:
        """The nodes that it reads, also through weights that are computed when asked for."""
        lazy = (source for source in node.all_input_nodes if source in self._walk.lazy)
        return set(node.all_input_nodes).union(*map(self._sources_of, lazy))

    def add(self, feed: Feed) -> None:
        values = {self._inputs[name].name: x for name, x in self._runner.prepare(feed).items()}
        self._shelf.put(len(self._cursors), values)
        self._cursors.append(0)

    def state(self, placeholder: fx.Node) -> Tensor:
        tensor: Tensor = self._state[placeholder]
        return tensor

    def precedes(self, first: fx.Node, second: fx.Node) -> bool:
        return self._place.get(first, -1) < self._place[second]

    def paused_before(self, stop: fx.Node, batches: int) -> Iterator[Walk]:
        """Bring the first `batches` batches to just before `stop`, in turn. Exhaust it."""
        walk = self._walk
        weights: dict[fx.Node, Tensor] = {}
        for number in range(batches):
            live = {self.nodes[name]: value for name, value in self._shelf.take(number).items()}
            walk.values = self._state | weights | live
            del live
            for node in self._order[self._cursors[number] : self._place[stop]]:
                for source in self._sources[node]:
                    is_fixed = source.target is quantize_weight and source.args[2] in self._state
                    if is_fixed and node not in walk.values:
                        weights[source] = walk.result(source)
                walk.result(node)
                for spent in (node, *self._sources[node]):
                    if self._last_user.get(spent, node) is node and spent not in self._state:
                        walk.values.pop(spent, None)
            self._cursors[number] = self._place[stop]
            yield walk
            own = walk.values.keys() - self._state.keys() - weights.keys()
            # A subgraph is a module, which the walk looks up again when it is needed.
            self._shelf.put(number, {n.name: walk.values[n] for n in own if n.op != "get_attr"})
        walk.values = {}
