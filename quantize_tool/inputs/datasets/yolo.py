"""Boxes in YOLO's format: a text file for each image, with a line for each box."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from quantize_tool.inputs.datasets.annotations import AnnotatedImage, Annotations, Box, numbers_at
from quantize_tool.inputs.datasets.splits import read_text
from quantize_tool.inputs.messages import Notify, explained
from quantize_tool.support.errors import InputError

NAME_FILES = ("data.yaml", "dataset.yaml", "classes.txt", "obj.names", "classes.names")
#: Labels lie at most this deep in their set, as in labels/train or train/labels.
_DEPTH = 3


def read_yolo(images: Sequence[Path], files: Mapping[Path, Path], notify: Notify) -> Annotations:
    """`files` has the text file of each image that shows something."""
    folders = next(iter(files.values())).absolute().parents[:_DEPTH]
    candidates = (folder / name for folder in folders for name in NAME_FILES)
    listing = next((file for file in candidates if file.is_file()), None)
    names = _read_names(listing, notify) if listing else None
    found = [
        AnnotatedImage(image, _read_boxes(files[image], names, notify) if image in files else [])
        for image in images
    ]
    read = [*files.values(), *filter(None, [listing])]
    return Annotations("YOLO", found, read, names, is_relative=True)


def _read_names(path: Path, notify: Notify) -> list[str]:
    text = read_text(path, notify)
    notify(f"The names of the boxes' classes come from {path}.")
    if path.suffix != ".yaml":
        return [name for line in text.split("\n") if (name := line.strip())]
    with explained(f"Cannot read the names in {path}", "List them under `names`, from class 0."):
        # This loader leaves all as text, so that a class called "no" does not become False.
        names = yaml.load(text, yaml.BaseLoader)["names"]
        if isinstance(names, dict):
            names = [names[str(number)] for number in range(len(names))]
        if not isinstance(names, list):
            raise TypeError("they are no list")
        return [name.strip() for name in names]


def _read_boxes(path: Path, names: list[str] | None, notify: Notify) -> list[Box]:
    boxes = []
    for number, line in enumerate(read_text(path, notify).split("\n"), 1):
        place, line = f"Line {number} of {path}", line.partition("#")[0]
        # A comma is a decimal mark where something else parts the numbers.
        cells = re.findall(r"[^\s;]+", re.sub(r",+(\s|$)", " ", line))
        cells = cells[0].split(",") if len(cells) == 1 else cells
        if not cells:
            continue
        if len(cells) != 5:
            raise InputError(
                f"{place} has {len(cells)} value(s), but a box has 5: its class, the x and y of "
                "its centre, its width and its height. Export boxes, not polygons or keypoints."
            )
        label, x, y, width, height = numbers_at(place, cells)
        if label < 0 or label % 1 or (names is not None and label >= len(names)):
            known = f"0 to {len(names) - 1}" if names else "whole numbers from 0"
            raise InputError(f"{place} has the class {label:g}, but they are {known}. Correct it.")
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        boxes.append(Box(place, names[int(label)] if names else int(label), corners))
    return boxes
