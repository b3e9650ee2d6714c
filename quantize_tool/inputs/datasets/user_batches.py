"""Bring each batch of the user's Dataset or DataLoader into the tool's form."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantize_tool.inputs.datasets.array_files import name_arrays
from quantize_tool.inputs.datasets.arrays import assign_roles, check_finite, is_positional, widened
from quantize_tool.inputs.datasets.layout import arrange_axes
from quantize_tool.inputs.datasets.pixels import PixelRows, standard_layout, suited_to
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.batches import Batch
from quantize_tool.support.errors import InputError


class BatchCleaner:
    """Makes a `Batch` of each item, by types and shapes alone, so that all are treated alike."""

    def __init__(self, options: DataOptions, source: str, notify: Notify) -> None:
        self._options, self._source, self._notify = options, source, notify
        self._announced: set[str] = set()
        #: What was applied to uint8 pixels. Floats are taken to be preprocessed already.
        self.preprocessing: ImagePreprocessing | None = None

    def __call__(self, item: Any, rows: Sequence[int] | None = None) -> Batch:
        arrays = self._named(item)
        names, label_name = assign_roles(list(arrays), self._options, self._source)
        if unused := [name for name in arrays if name not in (*names, label_name)]:
            self._announce(f"left out {elide(unused)}, which the model does not take")
        inputs = {name: self._tensor(name, arrays[name], rows) for name in names}
        labels = self._tensor(label_name, arrays[label_name], rows) if label_name else None
        if labels is not None and not labels.is_floating_point():
            labels = labels.long()
        if is_positional(names, self._options):
            return Batch((self._single_input(inputs[names[0]], labels),), {}, labels)
        return Batch((), {name: widened(tensor) for name, tensor in inputs.items()}, labels)

    def _named(self, item: Any) -> dict[str, Any]:
        if isinstance(item, Batch):
            names = self._options.input_names
            labels = {} if item.labels is None else {"labels": item.labels}
            return {**dict(zip(names, item.args, strict=False)), **item.kwargs, **labels}
        is_pair = isinstance(item, list | tuple) and len(item) == 2
        if is_pair and isinstance(item[0], Mapping):
            return {**item[0], "labels": item[1]}
        if is_pair and isinstance(item[0], list | tuple) and isinstance(item[0][0], Tensor):
            item = [*item[0], item[1]]
        return name_arrays(item, self._options, self._source)

    def _tensor(self, name: str, value: object, rows: Sequence[int] | None) -> Tensor:
        if not isinstance(value, Tensor) or value.dim() == 0:
            raise InputError(
                f"{self._source} gives '{name}' as a {type(value).__name__}, not a tensor with a "
                "row for each sample. Return tensors, arrays or numbers from the dataset."
            )
        tensor = value.detach().cpu()
        if not tensor.is_floating_point():
            return tensor
        if tensor.dtype != torch.float32:
            self._announce(f"converted '{name}' from {tensor.dtype} to float32")
        check_finite(tensor.float(), f"'{name}' of {self._source}", rows)
        return tensor.float()

    def _single_input(self, values: Tensor, labels: Tensor | None) -> Tensor:
        values, change = arrange_axes(values, self._options)
        if change:
            self._announce(change)
        if values.dtype != torch.uint8 or self._options.integer_input:
            return standard_layout(widened(values))
        pixels = PixelRows(values, 255, suited_to(labels, self._options))
        self.preprocessing = pixels.preprocessing
        self._announce(f"pixels in 0..255 are {pixels.preprocessing.describe()}")
        return pixels.take(range(len(values))).args[0]

    def _announce(self, change: str) -> None:
        if change not in self._announced:
            self._announced.add(change)
            self._notify(f"{self._source}: {change}.")
