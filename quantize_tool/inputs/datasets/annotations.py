"""Images with boxes drawn on them, whatever the format that stored those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from quantize_tool.inputs.datasets.image_files import ImageHeader
from quantize_tool.support.errors import InputError

#: Tools round their boxes, and let them pass the edge by a pixel or by this share of the side.
_LEEWAY = 0.01


class Box(NamedTuple):
    #: Where it is written, for messages.
    place: str
    #: Its class: a name, or the model's own number.
    label: str | int
    #: Left, top, right and bottom.
    corners: tuple[float, float, float, float]
    #: True for a crowd or a difficult object, which a model need not find.
    is_ignored: bool = False


@dataclass(frozen=True)
class AnnotatedImage:
    path: Path
    boxes: list[Box] = field(default_factory=list)
    #: The height and width that the annotation states, and where it does.
    stated_size: tuple[float, float] | None = None
    place: str = ""


@dataclass(frozen=True)
class Annotations:
    #: The format's name.
    kind: str
    images: list[AnnotatedImage]
    #: Those that the boxes were read from.
    files: list[Path]
    #: The classes in the set's own order, if it has one.
    classes: list[str] | None = None
    #: True if corners are shares of the image's sides, and not pixels.
    is_relative: bool = False


def numbers_at(place: str, values: Sequence[object]) -> list[float]:
    """Finite numbers, from numbers or from text with either decimal mark."""
    found = []
    for value in values:
        try:
            found.append(float(str(value).replace(",", ".")))
        except ValueError:
            found.append(math.nan)
        if not math.isfinite(found[-1]):
            what = "nothing" if value in (None, "") else f"'{str(value)[:40]}'"
            raise InputError(f"{place} has {what} where a number should be. Correct it.")
    return found


def relative_corners(image: AnnotatedImage, header: ImageHeader, is_relative: bool) -> Tensor:
    """[boxes, 4], as shares of the image's sides. Each box must lie in the image."""
    height, width = header.size
    if (stated := image.stated_size) and all(stated) and stated != header.size:
        is_turned = stated == (width, height)
        raise InputError(
            f"{image.place} gives a width of {stated[1]:g} and a height of {stated[0]:g}, but "
            f"{image.path} is {width} wide and {height} high"
            + " once it is turned upright" * is_turned
            + ". Use the image that the boxes were drawn on."
        )
    sides = torch.tensor([width, height] * 2, dtype=torch.float64)
    corners = torch.tensor([box.corners for box in image.boxes], dtype=torch.float64).view(-1, 4)
    corners = corners * sides if is_relative else corners
    leeway = (_LEEWAY * sides).clamp(min=1)
    faults = {
        "ends before it starts": corners[:, 2:] < corners[:, :2],
        "lies outside its image": (corners < -leeway) | (corners > sides + leeway),
    }
    for cause, is_wrong in faults.items():
        for number in is_wrong.any(1).nonzero()[:1, 0].tolist():
            left, top, right, bottom = corners[number].tolist()
            raise InputError(
                f"{image.boxes[number].place} has a box that {cause}: it runs from ({left:g}, "
                f"{top:g}) to ({right:g}, {bottom:g}), and {image.path} is {width} wide and "
                f"{height} high. Correct or remove it."
                + " YOLO's numbers are shares of the sides, from 0 to 1."
                * is_relative
            )
    return (corners / sides).float()
