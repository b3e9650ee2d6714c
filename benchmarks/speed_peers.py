"""The float and int8 files that speed.py compares ours with. This does not need torch."""

import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from quantize_tool.runtime.float_twin import float_twin
from quantize_tool.runtime.int8_peer import FORMS, write_int8
from quantize_tool.runtime.reader import load_onnx
from quantize_tool.runtime.session import PROVIDERS, session_options


def feed_for(names: Iterable[str], folder: Path) -> dict[str, NDArray[Any]]:
    """The case's input. Beside it, a mask hides nothing and token types are 0."""
    x = np.load(folder / "input.npy")
    return {
        name: np.full_like(x, "mask" in name) if "mask" in name or "type" in name else x
        for name in names
    }


def write_once(path: Path, write: Callable[[Path], None]) -> None:
    if not path.exists():
        draft = path.with_suffix(".draft.onnx")
        write(draft)
        shutil.move(draft, path)


def write_int8_forms(folder: Path) -> None:
    """Quantize the folder's float file in each form that could be the fastest."""
    source = folder / "float.onnx"
    graph = onnx.load(source).graph
    operators = [node.op_type for node in graph.node]
    is_convolutional = operators.count("Conv") > operators.count("MatMul")
    feeds = [feed_for((value.name for value in graph.input), folder)]
    for form in FORMS:
        if form != "dynamic" or not is_convolutional:
            write = partial(write_int8, source, feeds=feeds, form=form)
            write_once(folder / f"int8-{form}.onnx", write)


def peers_of(path: Path, case: Path) -> Path:
    """The folder of the peers that take and give what the file `path` does.

    That is the case's own folder if its float file does. Otherwise it is one inside that, with
    peers made from the file's own graph. Files with the same inputs and outputs share it.
    """
    model = load_onnx(path)
    if _ranks(model) == _ranks(onnx.load(case / "float.onnx")):
        return case
    folder = case / "+".join(value.name for value in (*model.graph.input, *model.graph.output))
    folder.mkdir(exist_ok=True)
    shutil.copy(case / "input.npy", folder)
    shape = np.load(folder / "input.npy").shape
    write_once(folder / "float.onnx", partial(_write_float_twin, model, shape))
    write_int8_forms(folder)
    return folder


def _ranks(model: onnx.ModelProto) -> list[list[int]]:
    sides = model.graph.input, model.graph.output
    return [[len(value.type.tensor_type.shape.dim) for value in side] for side in sides]


def _write_float_twin(model: onnx.ModelProto, shape: tuple[int, ...], path: Path) -> None:
    """With fixed sizes, as the cases' own peers have them, and its constants folded."""
    for value in model.graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
            axis.dim_value = size
    options = session_options(threads=1, kernels=False)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(float_twin(model).SerializeToString(), options, PROVIDERS)
