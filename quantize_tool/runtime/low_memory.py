"""Sessions that spare memory, for use while the PyTorch model is loaded too."""

import math
from pathlib import Path

import onnx
import onnxruntime

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.codecs.codec import Width
from quantize_tool.runtime.layer_table import layer_table
from quantize_tool.runtime.reader import layer_nodes, read_metadata, variant_of
from quantize_tool.runtime.session import (
    PROVIDERS,
    look_for_data_in,
    release_freed_memory,
    session_options,
)

#: onnxruntime needs 12 bytes a weight to unpack them all at load; see docs/training.md.
MOST_WEIGHTS_TO_FOLD = 64_000_000
#: Decoding streams again for each batch would take longer than the fit, so they get more memory.
_ALLOWANCE_FOR_STREAMS = 3
#: Decoding takes about 16 bytes a weight, and WebAssembly's 4 GB hold about 3 GB of that.
MOST_CODED_WEIGHTS_IN_A_BROWSER = 180_000_000


def can_fold(file: onnx.ModelProto) -> bool:
    """Whether the weights are few enough to unpack at load. Tables of a fixed width stay packed."""
    allowance = _ALLOWANCE_FOR_STREAMS if _has_streams(file) else 1
    return _unpacked_weights(file) <= MOST_WEIGHTS_TO_FOLD * allowance


def overflows_a_browser(file: onnx.ModelProto) -> bool:
    return _has_streams(file) and _unpacked_weights(file) > MOST_CODED_WEIGHTS_IN_A_BROWSER


def _has_streams(file: onnx.ModelProto) -> bool:
    return bool(read_metadata(file).get("format_version", 1) >= CODECS["coded"].version)


def _unpacked_weights(file: onnx.ModelProto) -> int:
    weights = sum(
        math.prod(attribute.ints)
        for node in layer_nodes(file)
        for attribute in node.attribute
        if attribute.name == "weight_shape" and _is_unpacked(*variant_of(node).split("_")[:2])
    )
    listed = (
        entry for entry in layer_table(file) if _is_unpacked(entry["kind"], entry["encoding"])
    )
    return weights + sum(int(math.prod(entry["weight_shape"])) for entry in listed)


def _is_unpacked(kind: str, encoding: str = "") -> bool:
    return kind != "Embedding" or not isinstance(CODECS.get(encoding), Width)


def low_memory_session(
    source: Path | bytes, folder: Path, *, fold: bool, kernels: bool = False, optimize: bool = True
) -> onnxruntime.InferenceSession:
    """Open a file whose external data is in `folder`. onnxruntime's errors pass through."""
    release_freed_memory()
    options = session_options(threads=None, kernels=kernels, optimize=optimize)
    options.log_severity_level = 4
    # Waiting threads would take the cores from PyTorch, which runs between the calls.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False
    if not (optimize and fold):
        # Unpack each weight just before its layer runs, and free it after.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = options.enable_mem_reuse = False
    if isinstance(source, bytes):
        look_for_data_in(options, folder)
    # In onnxruntime 1.21 the second fails on unfolded decoders, whose nodes have no names.
    skipped = None if fold else ["ConstantFolding", "GatherSliceToSplitFusion"]
    return onnxruntime.InferenceSession(source, options, PROVIDERS, disabled_optimizers=skipped)
