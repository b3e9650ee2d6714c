"""A model's input with the boxes that were found in it, for the report."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw
from torch import Tensor

from quantize_tool.tasks.boxes import confident
from quantize_tool.tasks.task import SHOWN_SIDE

_LINE_HEIGHT = 11


def with_boxes(pixels: Tensor, found: Tensor, name_of: Callable[[int], str]) -> Tensor:
    """The picture in 0..1. Like `pixels`, it has its channels first."""
    pixels = pixels[: 3 if len(pixels) >= 3 else 1].float().cpu().expand(3, -1, -1)
    pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12)
    image = Image.fromarray((255 * pixels).movedim(0, -1).byte().contiguous().numpy())
    # Drawn at the report's own size, as shrinking would blur the lines and the names.
    scale = SHOWN_SIDE / max(image.size)
    image = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
    pen = ImageDraw.Draw(image)
    for *corners, number, score in reversed(confident(found).tolist()):
        left, top, right, bottom = (max(value * scale, 0) for value in corners)
        colour = ImageColor.getrgb(f"hsv({round(number * 222.5) % 360},70%,100%)")
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=2)
        text, place = f"{name_of(int(number))} {score:.0%}", (left, max(top - _LINE_HEIGHT, 0))
        pen.rectangle(pen.textbbox(place, text), colour)
        pen.text(place, text, "black")
    return torch.from_numpy(np.array(image)).movedim(-1, 0) / 255
