"""Decode image files as they are needed, so that memory does not grow with the set."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from quantize_tool.inputs import limits
from quantize_tool.inputs.datasets.layout import arrange_axes
from quantize_tool.inputs.datasets.pixels import standard_layout
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.messages import explained
from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.batches import Batch, Rows
from quantize_tool.support.errors import InputError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm"),
)
#: Pillow picks a decoder by content, and one that is left out here starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_ORIENTATION_TAG, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Reads only the header until pixels are asked for."""
    with (
        explained(f"Cannot read the image {path}", "Remove or replace it."),
        warnings.catch_warnings(action="ignore"),
        Image.open(path, formats=_FORMATS) as image,
    ):
        limits.check_image(str(path), image.height, image.width)
        if image.mode == "F":
            raise InputError(f"{path} has float pixels of unknown range. Save the set as .npz.")
        yield image


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Height and width, once the camera's rotation is applied."""
    if image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS:
        return image.width, image.height
    return image.height, image.width


class ImageRows(Rows):
    def __init__(
        self, paths: Sequence[Path], preprocessing: ImagePreprocessing, options: DataOptions
    ) -> None:
        self._paths, self._preprocessing, self._options = paths, preprocessing, options

    def __len__(self) -> int:
        return len(self._paths)

    def take(self, indices: Sequence[int]) -> Batch:
        pixels = torch.stack([self._read(self._paths[index]) for index in indices])
        images = self._preprocessing.normalise(pixels.float() / 255)
        if self._options.sample_shape:
            images, _ = arrange_axes(images, self._options)
        return Batch((standard_layout(images),))

    def _read(self, path: Path) -> Tensor:
        with opened(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
                image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            image = image.convert(MODES[self._preprocessing.channels or 3])
            size, (rows, columns) = self._preprocessing.resize_plan(image.height, image.width)
            resample = Image.Resampling[self._preprocessing.interpolation.upper()]
            pixels = np.atleast_3d(np.array(image.resize(size[::-1], resample)))
        return torch.from_numpy(pixels[rows, columns].copy()).permute(2, 0, 1)
