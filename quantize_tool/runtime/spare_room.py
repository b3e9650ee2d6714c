"""Caches with room to spare, to which the kernel library appends without copying them."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray
from onnxruntime import InferenceSession, OrtValue

from quantize_tool.formats.layers import KERNEL_DOMAIN
from quantize_tool.runtime.session import create_session
from quantize_tool.support.errors import InputError

_LEAST_TOKENS = 256


def roomy_caches(model: onnx.ModelProto) -> dict[str, str]:
    """By input, the output of each cache that only our attention reads, even for its length."""
    graph = model.graph
    nodes = (node for node in _all_nodes(graph) if not _reads_batch_size(node))
    reads = Counter(name for node in nodes for name in node.input)
    inputs, outputs = ({value.name for value in ends} for ends in (graph.input, graph.output))
    return {
        past: present
        for node in graph.node
        if node.domain == KERNEL_DOMAIN and node.op_type.startswith("CachedAttention_masked")
        for past, present in zip(node.input[3:5], node.output[1:], strict=True)
        if past in inputs and present in outputs and (reads[past], reads[present]) == (1, 0)
    }


def _reads_batch_size(node: onnx.NodeProto) -> bool:
    return node.op_type == "Shape" and any((x.name, x.i) == ("end", 1) for x in node.attribute)


def _all_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    branches = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return [*graph.node, *(node for branch in branches for node in _all_nodes(branch))]


@functools.cache
def library_takes_nodes() -> bool:
    """False on a processor that it has no kernels for, where each node runs as its function."""
    lone_node = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 20, "{KERNEL_DOMAIN}" : 1]>
        lone (float[2] x) => (float[1] y)
        {{ y = {KERNEL_DOMAIN}.Gate_silu<format_version=3>(x) }}"""
    )
    try:
        create_session(lone_node.SerializeToString(), threads=1, kernels=True)
    except InputError:
        return False
    return True


class RoomyRunner:
    """Runs a decoder with some of its caches bound, as input and as output, to the same memory."""

    def __init__(self, session: InferenceSession, caches: Mapping[str, str]) -> None:
        """`caches` are some of those that `roomy_caches` gives."""
        self._session, self._caches = session, caches
        self._shapes = {value.name: value.shape for value in session.get_inputs()}
        self._binding = session.io_binding()
        self._arrays: list[NDArray[np.float32]] = []
        #: The outputs in the order in which they were first bound.
        self._places = {name: place for place, name in enumerate(caches.values())}

    def reserve(self, batch: int, kept: int, tokens: int) -> None:
        """Make room for `tokens`, of which the first `kept` are there already."""
        old = self._arrays
        if old and len(old[0]) == batch and old[0].shape[2] >= tokens:
            return
        room = max(2 * tokens, _LEAST_TOKENS)
        shapes = [(batch, self._shapes[n][1], room, self._shapes[n][3]) for n in self._caches]
        ends = np.cumsum([np.prod(shape) for shape in shapes])
        # In one block, NumPy asks for large pages. The kernels are fastest at the start of a line.
        block = np.empty(ends[-1] + 16, np.float32)
        parts = np.split(block[-block.ctypes.data % 64 // 4 :], ends)
        self._arrays = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
        for before, array in zip(old if kept else (), self._arrays, strict=False):
            array[:, :, :kept] = before[:, :, :kept]
        for (past, present), array in zip(self._caches.items(), self._arrays, strict=True):
            self._binding.bind_ortvalue_input(past, value := OrtValue.ortvalue_from_numpy(array))
            self._binding.bind_ortvalue_output(present, value)

    def run(self, names: list[str], feed: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """As a session's `run`, for the other inputs and outputs."""
        for name, array in feed.items():
            self._binding.bind_cpu_input(name, array)
        for name in names:
            self._binding.bind_output(name)
            self._places.setdefault(name, len(self._places))
        self._session.run_with_iobinding(self._binding)
        outputs = self._binding.get_outputs_as_ortvaluevector()
        return [outputs[self._places[name]].numpy() for name in names]
