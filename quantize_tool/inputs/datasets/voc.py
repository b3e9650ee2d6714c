"""Boxes in Pascal VOC's format: an XML file for each image."""

from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from quantize_tool.inputs.datasets.annotations import AnnotatedImage, Annotations, Box, numbers_at
from quantize_tool.inputs.datasets.splits import read_text
from quantize_tool.inputs.messages import Notify, explained
from quantize_tool.inputs.tables.notation import is_set
from quantize_tool.support.errors import InputError

_EDGES = ("xmin", "ymin", "xmax", "ymax")


def read_voc(files: Mapping[Path, Path], notify: Notify) -> Annotations:
    """`files` has each image's XML file."""
    images = [_read_one(image, file, notify) for image, file in files.items()]
    # VOC counts pixels from 1, and includes the last. Other tools count from 0, which shows.
    if all(min(box.corners[:2]) >= 1 for image in images for box in image.boxes):
        for image in images:
            image.boxes[:] = map(_from_zero, image.boxes)
    return Annotations("VOC", images, list(files.values()))


def _from_zero(box: Box) -> Box:
    left, top, right, bottom = box.corners
    return box._replace(corners=(left - 1, top - 1, right, bottom))


def _read_one(image: Path, file: Path, notify: Notify) -> AnnotatedImage:
    with explained(f"Cannot read {file}", "Correct it, or export it again as VOC XML."):
        root = ElementTree.fromstring(read_text(file, notify).strip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # Without any namespace.
    if root.tag != "annotation":
        raise InputError(f"{file} starts with <{root.tag}>, not VOC's <annotation>. Export it so.")
    boxes = []
    for number, thing in enumerate(root.findall("object"), 1):
        place = f"Object {number} of {file}"
        if not (name := _text(thing, "name")):
            raise InputError(f"{place} has no name. Give its class, or remove it.")
        if not (frames := thing.findall("bndbox")):
            raise InputError(f"{place} has no bndbox. Give it one, or remove it.")
        is_difficult = is_set(_text(thing, "difficult"))
        for frame in frames:
            left, top, right, bottom = (
                numbers_at(f"{place}, {edge},", [_text(frame, edge)])[0] for edge in _EDGES
            )
            boxes.append(Box(place, name, (left, top, right, bottom), is_difficult))
    sides = [_text(root, f"size/{side}") or 0 for side in ("height", "width")]
    height, width = numbers_at(f"The size in {file}", sides)
    return AnnotatedImage(image, boxes, (height, width), str(file))


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
