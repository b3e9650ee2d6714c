"""onnxruntime sessions, with or without the kernel library."""

import os
from pathlib import Path

import onnxruntime

from quantize_tool.errors import InputError
from quantize_tool.runtime.library import find_library, library_path


def open_session(
    path: str | os.PathLike[str], threads: int | None = None
) -> onnxruntime.InferenceSession:
    """A CPU session for an exported file, on our kernels if they are installed."""
    if not Path(path).is_file():
        raise InputError(f"{path} does not exist. Give the path of an exported .onnx file.")
    return create_session(path, threads=threads, kernels=find_library() is not None)


def session_options(
    *, threads: int | None, kernels: bool, optimize: bool = True
) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if threads is not None:
        if threads < 1:
            raise InputError(f"The thread count must be 1 or more, not {threads}.")
        options.intra_op_num_threads = threads
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if kernels:
        options.register_custom_ops_library(library_path())
    return options


def create_session(
    model: str | os.PathLike[str] | bytes,
    *,
    threads: int | None = None,
    kernels: bool = False,
    optimize: bool = True,
) -> onnxruntime.InferenceSession:
    options = session_options(threads=threads, kernels=kernels, optimize=optimize)
    source = model if isinstance(model, bytes) else os.fspath(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
