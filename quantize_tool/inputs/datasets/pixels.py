"""Arrays of pixels, kept as they are stored and converted a batch at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from quantize_tool.inputs.datasets.layout import MAX_IMAGE_CHANNELS, image_channels
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.batches import Batch, Rows


def white_level(values: Tensor, options: DataOptions) -> int | None:
    """The value of a white pixel, or None where the values are to be used as they are."""
    if values.dtype == torch.uint8:
        if options.integer_input or options.tokenizer is not None:
            return None
        return 255 if values.max() > 1 else 1
    if options.preprocessing is None or values.dtype == torch.bool or values.min() < 0:
        return None  # Normalised pixels always include negative ones.
    if values.max() <= 1:
        return 1
    return 255 if values.max() <= 255 and bool((values[:64] % 1 == 0).all()) else None


def suited_to(labels: Tensor | None, options: DataOptions) -> DataOptions:
    """The options without a crop if the labels are masks or images, which would not line up."""
    if labels is None or labels.dim() < 3 or options.preprocessing is None:
        return options
    return replace(options, preprocessing=replace(options.preprocessing, crop_ratio=None))


class PixelRows(Rows):
    def __init__(self, pixels: Tensor, white: int, options: DataOptions) -> None:
        # A model may take the channels last, and they are normalised one by one all the same.
        self._is_last = (
            pixels.dim() == 4 and pixels.shape[3] <= MAX_IMAGE_CHANNELS < pixels.shape[1]
        )
        pixels = pixels.movedim(3, 1) if self._is_last else pixels
        self._pixels, self._white = pixels, white
        given = replace(options.preprocessing or ImagePreprocessing(), library=None)
        is_image = pixels.dim() == 4 and pixels.shape[1] <= MAX_IMAGE_CHANNELS
        channels = pixels.shape[1] if is_image else 1
        self.repeats_grey = is_image and channels == 1 and image_channels(options) == 3
        if not is_image:
            given = replace(given, size=None, crop_ratio=None)
        elif given.size == tuple(pixels.shape[2:]):
            given = replace(given, crop_ratio=None)
        self.preprocessing = given.for_channels(3 if self.repeats_grey else channels)

    def __len__(self) -> int:
        return len(self._pixels)

    def take(self, indices: Sequence[int]) -> Batch:
        images = self._pixels[torch.as_tensor(indices, dtype=torch.int64)].float() / self._white
        is_resized = self.preprocessing.size not in (None, tuple(images.shape[2:]))
        if is_resized:
            size = self.preprocessing.scaled_size(*images.shape[2:])
            mode = "bicubic" if self.preprocessing.interpolation == "bicubic" else "bilinear"
            images = functional.interpolate(images, size, mode=mode, antialias=True).clamp(0, 1)
        if self.repeats_grey:
            images = images.expand(-1, 3, -1, -1)
        images = self.preprocessing.normalise(images)
        images = self.preprocessing.centred(images) if is_resized else images
        return Batch((standard_layout(images.movedim(1, 3) if self._is_last else images),))


def standard_layout(tensor: Tensor) -> Tensor:
    """The tensor with standard strides, which `contiguous` does not give a one-channel image."""
    return tensor.contiguous().view(-1).view(tensor.shape)
