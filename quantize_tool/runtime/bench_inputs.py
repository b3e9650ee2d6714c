"""Made-up inputs for timing a file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from quantize_tool.runtime.reader import read_input_shapes
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

Shapes = Mapping[str, Sequence[int]]
Feed = dict[str, NDArray[Any]]


def choose_shapes(
    model: onnx.ModelProto, name: str, batch: int, known: Shapes, given: Sequence[int] | None
) -> dict[str, list[int]]:
    """A shape for each input, with its free sizes from `batch`, `given` or else `known`."""
    declared = read_input_shapes(model)
    if given and all(len(shape) != len(given) for shape in declared.values()):
        raise InputError(
            f"{Option('input_shape')} fits no input of {name}, which takes {declared}."
        )
    first = next((shape[0] for shape in declared.values() if shape), None)
    if any("batch" in shape for shape in declared.values()):
        first = "batch"
    if isinstance(first, int) and first != batch:
        raise InputError(f"{name} takes only a batch of {first}. Give {Option('batch', first)}.")
    shapes = {}
    for key, shape in declared.items():
        is_given = given is not None and len(given) == len(shape)
        example = given if given and is_given else known.get(key, ())
        sizes = []
        for axis, size in enumerate(shape):
            if isinstance(size, str) and size == first and (axis == 0 or size != "any"):
                sizes.append(batch)
            elif isinstance(size, int) and not (is_given and axis and example[axis] != size):
                sizes.append(size)
            elif isinstance(size, str) and len(example) == len(shape):
                sizes.append(example[axis])
            else:
                raise InputError(
                    f"{name} takes {key} as {shape}. Give {Option('input_shape')} with all of its "
                    "sizes."
                )
        shapes[key] = sizes
    return shapes


def make_feed(model: onnx.ModelProto, shapes: Shapes) -> Feed:
    """Normal noise for floats, ones for masks, and 0, which every table has, for other integers."""
    generator = np.random.default_rng(0)
    feed: Feed = {}
    for value in model.graph.input:
        if value.name not in shapes:
            continue
        if not value.type.tensor_type.elem_type:
            raise InputError(f"The input {value.name} is not a tensor, so none can be made up.")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if dtype.kind == "f":
            feed[value.name] = np.asarray(generator.standard_normal(shapes[value.name]), dtype)
        else:
            feed[value.name] = np.full(shapes[value.name], "mask" in value.name, dtype)
    return feed
