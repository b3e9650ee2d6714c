"""Annotated images as rows, whose labels are boxes in pixels of the model's input."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from quantize_tool.inputs.datasets.annotations import Annotations, relative_corners
from quantize_tool.inputs.datasets.class_names import index_labels, unify_spellings
from quantize_tool.inputs.datasets.image_files import place_in_input, read_header
from quantize_tool.inputs.datasets.image_folders import image_rows
from quantize_tool.inputs.datasets.labels import PairedRows
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.messages import Notify
from quantize_tool.support.batches import Rows
from quantize_tool.support.errors import InputError


def read_annotated(
    found: Annotations, source: Path, options: DataOptions, notify: Notify
) -> LoadedData:
    """A label has a line for each box: its corners, its class, and 1 if it is to be ignored."""
    headers = [read_header(image.path) for image in found.images]
    pairs = zip(found.images, headers, strict=True)
    corners = torch.cat([relative_corners(*pair, found.is_relative) for pair in pairs])
    rows: Rows
    rows, preprocessing = image_rows(source, headers, options, notify)
    if not len(corners):
        notify(f"{source}: the {found.kind} annotations hold no box, so the images have no labels.")
        return LoadedData(rows, preprocessing=preprocessing)
    classes, names = _classes(found, source, options, notify)
    ignored = torch.tensor([box.is_ignored for image in found.images for box in image.boxes])
    counts = [len(image.boxes) for image in found.images]
    by_image = torch.column_stack([corners, classes, ignored]).split(counts)
    notify(
        f"{source}: read {len(corners)} boxes of {len(classes.unique())} class(es) as {found.kind}"
        + f", of which {int(ignored.sum())} are crowds or difficult" * bool(ignored.any())
        + "."
    )
    place_of, most = cache(lambda size: place_in_input(size, preprocessing)), max(counts)

    def read_labels(indices: Sequence[int]) -> Tensor:
        labels = torch.full((len(indices), most, 6), -1.0)
        for label, index in zip(labels, indices, strict=True):
            start, sides = place_of(headers[index].size)
            label[: counts[index]] = by_image[index]
            label[: counts[index], :4] = start.repeat(2) + sides.repeat(2) * by_image[index][:, :4]
        return labels

    rows = PairedRows(rows, read_labels)
    return LoadedData(rows, names, preprocessing=preprocessing, task_hint="detection")


def _classes(
    found: Annotations, source: Path, options: DataOptions, notify: Notify
) -> tuple[Tensor, list[str] | None]:
    boxes = [box for image in found.images for box in image.boxes]
    if isinstance(boxes[0].label, str):
        names = [str(box.label) for box in boxes]
        names = names if found.classes else unify_spellings(names, str(source), notify)
        return index_labels(names, options, str(source), notify, found.classes)
    known = options.class_names
    if known and (stray := next((box for box in boxes if int(box.label) >= len(known)), None)):
        raise InputError(
            f"{stray.place} has the class {stray.label}, but the model's are 0 to "
            f"{len(known) - 1}. Correct it, or list the set's names in a classes.txt beside it."
        )
    return torch.tensor([box.label for box in boxes]), None
