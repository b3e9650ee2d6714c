"""onnxruntime sessions, with or without the kernel library."""

import ctypes
import os
import sys
from pathlib import Path

import onnxruntime

from quantize_tool.runtime.library import find_library, library_path
from quantize_tool.runtime.reader import check_name, stored_size
from quantize_tool.support.errors import InputError, first_line

PROVIDERS = ("CPUExecutionProvider",)


def open_session(
    path: str | os.PathLike[str], threads: int | None = None
) -> onnxruntime.InferenceSession:
    """A CPU session for an exported file, on our kernels if they are installed.

    Args:
        path: The exported file.
        threads: How many the session uses; by default onnxruntime's choice.

    Example:
        >>> qt.open_session("model.onnx").run(None, {"input": x.numpy()})[0].shape
        (512, 4)
    """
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


def look_for_data_in(options: onnxruntime.SessionOptions, folder: Path) -> None:
    """Say where the external data is, for a model that is given as bytes."""
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(folder.absolute()))


def create_session(
    model: str | os.PathLike[str] | bytes,
    *,
    threads: int | None = None,
    kernels: bool = False,
    optimize: bool = True,
    repeats_shapes: bool = True,
) -> onnxruntime.InferenceSession:
    options = session_options(threads=threads, kernels=kernels, optimize=optimize)
    # onnxruntime plans its memory for each set of shapes, and keeps every plan.
    options.enable_mem_pattern = repeats_shapes
    source = model if isinstance(model, bytes) else os.fspath(model)
    if isinstance(source, str):
        check_name(source)
    release_freed_memory()
    try:
        session = onnxruntime.InferenceSession(source, options, providers=PROVIDERS)
    except Exception as error:  # onnxruntime's errors share no base class
        name = "the model" if isinstance(source, bytes) else source
        if isinstance(source, str):
            stored_size(source)  # Explains a cut-short file, a newer version or missing data.
        raise InputError(
            f"onnxruntime {onnxruntime.__version__} cannot load {name} ({first_line(error)}). "
            "Export it again, or upgrade onnxruntime."
        ) from error
    release_freed_memory()
    return session


def release_freed_memory() -> None:
    """Give back the blocks that unpacking weights has freed, which glibc keeps until asked."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
