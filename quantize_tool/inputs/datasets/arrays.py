"""Named arrays, from any file format, turned into checked rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantize_tool.inputs import limits
from quantize_tool.inputs.datasets.class_names import index_labels
from quantize_tool.inputs.datasets.labels import with_labels
from quantize_tool.inputs.datasets.layout import arrange_axes, unflattened
from quantize_tool.inputs.datasets.pixels import PixelRows, standard_layout, suited_to, white_level
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.messages import Notify, elide, explained
from quantize_tool.support.batches import LABEL_KEYS, Batch, Rows, TensorRows
from quantize_tool.support.errors import InputError

_INPUT_KEYS = ("x", "inputs", "input", "images", "image", "data", "features")


def assign_roles(
    names: list[str], options: DataOptions, source: str
) -> tuple[list[str], str | None]:
    """The names that are the model's inputs, in the order of `forward`, and the label's name."""
    required = options.input_names[: options.required_inputs]
    label = next(
        (name for name in names if name.lower() in LABEL_KEYS and name not in required), None
    )
    rest = [name for name in names if name != label]
    inputs = [name for name in options.input_names if name in rest]
    first = options.input_names[0] if options.input_names else None
    if options.required_inputs <= 1 and not inputs:
        inputs = rest if len(rest) == 1 else [name for name in rest if name.lower() in _INPUT_KEYS]
        if len(inputs) == 1:
            return inputs, label
    elif set(required) <= set(inputs):
        return inputs, label
    wanted = ", ".join(required) if len(required) > 1 else first or "x"
    raise InputError(
        f"{source} holds {elide(names, 8) or 'nothing'}, but the model takes {wanted}. Name the "
        "inputs after those arguments, and the labels y."
    )


def is_positional(inputs: list[str], options: DataOptions) -> bool:
    """Whether there is a single input, and it is not named after a later argument."""
    return len(inputs) == 1 and inputs[0] not in options.input_names[1:]


def rows_from_arrays(
    arrays: Mapping[str, Any], options: DataOptions, source: str, notify: Notify
) -> LoadedData:
    names, label_name = assign_roles(list(arrays), options, source)
    if unused := [name for name in arrays if name not in (*names, label_name)]:
        notify(f"{source}: left out {elide(unused)}, which the model does not take.")
    inputs = {name: _checked(arrays[name], f"'{name}' in {source}", notify) for name in names}
    labels = class_names = None
    if label_name is not None:
        labels, class_names = _labels(arrays[label_name], options, source, notify)
    counts = {name: len(tensor) for name, tensor in inputs.items()}
    if label_name is not None and labels is not None:
        counts[label_name] = len(labels)
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(
            f"The arrays in {source} differ in their number of rows: {listed}. Put the rows on "
            "the first axis of each."
        )
    if is_positional(names, options):
        loaded = _single_input(inputs[names[0]], suited_to(labels, options), source, notify)
    else:
        named = {name: widened(tensor) for name, tensor in inputs.items()}
        loaded = LoadedData(TensorRows(Batch((), named)))
    assert isinstance(loaded.data, Rows)
    return replace(loaded, data=with_labels(loaded.data, labels), class_names=class_names)


def _single_input(values: Tensor, options: DataOptions, source: str, notify: Notify) -> LoadedData:
    values, change = arrange_axes(unflattened(values, options), options)
    if change:
        notify(f"{source}: {change}.")
    if white := white_level(values, options):
        rows = PixelRows(values, white, options)
        grey = "repeated from grey to RGB, " if rows.repeats_grey else ""
        notify(f"{source}: pixels in 0..{white} are {grey}{rows.preprocessing.describe()}.")
        return LoadedData(rows, preprocessing=rows.preprocessing)
    if options.preprocessing:
        notify(f"{source}: the values are not raw pixels, so they are not resized or normalised.")
    takes_floats = options.integer_input is False or (options.channels and values.dim() > 2)
    if options.integer_input and values.is_floating_point():
        if bool((values % 1 != 0).any()):
            raise InputError(f"{source} holds fractions, but the model takes indices. Check it.")
        notify(f"{source}: converted whole-valued floats to int64.")
        values = values.long()
    elif not options.integer_input and takes_floats and not values.is_floating_point():
        notify(f"{source}: converted {_type_name(values)} values to float32, without scaling.")
        values = values.float()
    return LoadedData(TensorRows(Batch((standard_layout(widened(values)),))))


def _labels(
    values: Any, options: DataOptions, source: str, notify: Notify
) -> tuple[Tensor, list[str] | None]:
    if isinstance(values, np.ndarray | list):
        with explained(f"Cannot read the labels in {source}", "Give one label for each row."):
            values = np.asarray(values)
        if values.dtype.kind in "US":
            names = values.astype(str).reshape(-1).tolist()
            return index_labels(names, options, source, notify)
    labels = _checked(values, f"the labels in {source}", notify)
    if options.has_numerals_for_classes and labels.numel() == len(labels):
        names = [f"{n:.12g}" for n in labels.flatten().tolist()]
        return index_labels(names, options, source, notify)
    return (labels if labels.is_floating_point() else labels.long()), None


def _checked(values: Any, name: str, notify: Notify) -> Tensor:
    """The values as a finite tensor of one or more rows, whose floats are float32."""
    with explained(f"Cannot read {name} as numbers", "Store a plain numeric array."):
        if not isinstance(values, Tensor):
            array = np.asarray(values)
            values = np.require(array, array.dtype.newbyteorder("="), ("W", "E", "C"))
        tensor = torch.as_tensor(values).detach().cpu()
    limits.check_tensor(name, tensor.shape, tensor.element_size())
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise InputError(f"Cannot use {name}: it is complex or sparse. Store real, dense values.")
    if tensor.dim() == 0 or tensor.numel() == 0:
        raise InputError(f"There are no rows in {name} (shape {tuple(tensor.shape)}). Check it.")
    if not tensor.is_floating_point():
        return tensor if tensor.dtype in (torch.uint8, torch.bool) else tensor.long()
    if tensor.dtype != torch.float32:
        notify(f"Converted {name} from {_type_name(tensor)} to float32.")
        tensor = tensor.float()
    check_finite(tensor, name)
    return tensor


def check_finite(tensor: Tensor, name: str, rows: Sequence[int] | None = None) -> None:
    """Refuse NaN and infinity. `rows` numbers the rows of a batch drawn from a larger set."""
    # The extremes show any NaN or infinity without a mask as large as the data.
    if tensor.numel() == 0 or all(extreme.isfinite() for extreme in tensor.aminmax()):
        return
    bad = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero().flatten().tolist()
    listed = elide(bad if rows is None else [rows[index] for index in bad])
    raise InputError(f"NaN or infinity in {name}, at row {listed}. Remove or fill those rows.")


def widened(tensor: Tensor) -> Tensor:
    """Integers of any width as int64."""
    return tensor if tensor.is_floating_point() or tensor.dtype == torch.bool else tensor.long()


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
