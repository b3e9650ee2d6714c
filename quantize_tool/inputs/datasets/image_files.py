"""Decode image files as they are needed, so that memory does not grow with the set."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps
from torch import Tensor
from torch.nn import functional

from quantize_tool.inputs import limits
from quantize_tool.inputs.datasets.layout import arrange_axes
from quantize_tool.inputs.datasets.pixels import standard_layout
from quantize_tool.inputs.datasets.sample_files import File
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
_BITS_TAG, _ORIENTATION_TAG, _SIDEWAYS = 0x0102, 0x0112, (5, 6, 7, 8)


@contextmanager
def opened(path: File) -> Iterator[ImageFile.ImageFile]:
    """The image, of which only the header is read until pixels are asked for."""
    with (
        explained(f"Cannot read the image {path}", "Remove or replace it."),
        warnings.catch_warnings(action="ignore"),
        # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that is sideways.
        path.open("rb") as file,
        Image.open(file, formats=_FORMATS) as image,
    ):
        limits.check_image(str(path), image.height, image.width)
        yield image


def _white_of(image: Image.Image, path: File) -> int:
    """The value of white, as the file's format defines it."""
    # Pillow also gives the mode I to 16-bit PNG and PNM files, but in TIFF it is signed or 32-bit.
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        kind = "float" if image.mode == "F" else "signed or 32-bit"
        raise InputError(
            f"{path} has {kind} pixels, whose range the file does not state. Scale them as in "
            "training, and save the set as .npz."
        )
    if not image.mode.startswith("I"):
        return 255
    bits: int = getattr(image, "tag_v2", {}).get(_BITS_TAG, (16,))[0]
    return (1 << bits) - 1


@dataclass(frozen=True)
class ImageHeader:
    path: File
    #: Height and width, once the camera's rotation is applied.
    size: tuple[int, int]
    mode: str
    white: int
    #: True for colour of 16 bits, of which Pillow keeps the upper 8.
    loses_bits: bool

    def __str__(self) -> str:
        return f"{self.path} is {self.size[0]}x{self.size[1]}"


def read_header(path: File) -> ImageHeader:
    with opened(path) as image:
        white = _white_of(image, path)
        loses_bits = white == 255 and any(";16" in str(tile[3]) for tile in image.tile[:1])
        is_sideways = image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS
        is_sideways &= image.format != "TIFF"  # Pillow gives its size upright already.
        size = (image.width, image.height) if is_sideways else (image.height, image.width)
        return ImageHeader(path, size, image.mode, white, loses_bits and image.format != "BMP")


def read_image(path: File, preprocessing: ImagePreprocessing) -> Tensor:
    """The image as the model takes it: (channels, height, width)."""
    with opened(path) as stored:
        white, image = _white_of(stored, path), ImageOps.exif_transpose(stored)
        if white > 255:  # Pillow would clip it at 255, and libraries' transforms go through that.
            return preprocessed(
                Image.fromarray(np.asarray(image, np.float32)), preprocessing, white
            )
        return _prepared(image, preprocessing)


def _prepared(image: Image.Image, preprocessing: ImagePreprocessing) -> Tensor:
    image = image.convert(MODES[preprocessing.channels or 3])
    if preprocessing.transform is None:
        return preprocessed(image, preprocessing)
    pixels = preprocessing.transform.apply(image).float()
    if pixels.shape[1:] == preprocessing.size or preprocessing.fit == "within":
        return pixels
    stretched: Tensor = functional.interpolate(
        pixels[None], preprocessing.size, mode="bilinear", antialias=True
    )
    return stretched[0]


def place_in_input(
    size: tuple[int, int], preprocessing: ImagePreprocessing
) -> tuple[Tensor, Tensor]:
    """Where an image of this size lands in the input: its (left, top) and (width, height).

    Each library scales and pads in its own way. The image is where a black and a white one differ.
    """
    black, white = (_prepared(Image.new("L", size[::-1], grey), preprocessing) for grey in (0, 255))
    change = (white - black).abs().amax(0)
    is_image = change > change.max() / 2
    lines = is_image.any(0).float(), is_image.any(1).float()
    return torch.stack([x.argmax() for x in lines]), torch.stack([x.sum() for x in lines])


def preprocessed(image: Image.Image, preprocessing: ImagePreprocessing, white: int = 255) -> Tensor:
    size = preprocessing.scaled_size(image.height, image.width)
    scaled = image.resize(size[::-1], Image.Resampling[preprocessing.interpolation.upper()])
    pixels = torch.from_numpy(np.atleast_3d(np.array(scaled))).permute(2, 0, 1) / white
    pixels = pixels.clamp(0, 1).expand(preprocessing.channels or -1, -1, -1)
    return preprocessing.centred(preprocessing.normalise(pixels[None]))[0]


class ImageRows(Rows):
    def __init__(
        self, paths: Sequence[File], preprocessing: ImagePreprocessing, options: DataOptions
    ) -> None:
        self._paths, self._preprocessing, self._options = paths, preprocessing, options
        if preprocessing.fit == "within":
            self.batch_limit = 1

    def __len__(self) -> int:
        return len(self._paths)

    def take(self, indices: Sequence[int]) -> Batch:
        images = torch.stack([read_image(self._paths[i], self._preprocessing) for i in indices])
        if self._options.sample_shape:
            images, _ = arrange_axes(images, self._options)
        return Batch((standard_layout(images),))
