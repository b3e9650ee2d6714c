"""Arrange the axes of an array the way the model takes them."""

import math

from torch import Tensor

from quantize_tool.inputs.datasets.source import DataOptions

#: More channels than this are not colours, and a model may well form them itself by reshaping.
MAX_IMAGE_CHANNELS = 4


def image_channels(options: DataOptions) -> int | None:
    channels = options.channels
    if options.sample_shape and len(options.sample_shape) == 3:
        channels = options.sample_shape[0]
    elif channels is None and options.preprocessing:
        channels = options.preprocessing.channels
    return channels if channels and channels <= MAX_IMAGE_CHANNELS else None


def arrange_axes(rows: Tensor, options: DataOptions) -> tuple[Tensor, str | None]:
    """The rearranged rows, and what was done. A shape that cannot be explained is left alone."""
    shape, wanted = tuple(rows.shape[1:]), options.sample_shape
    if shape == wanted:
        return rows, None
    if wanted and len(shape) > 1 and (shape[-1], *shape[:-1]) == wanted:
        return rows.movedim(-1, 1), "moved the channels from the last axis to the first"
    if wanted and math.prod(shape) == math.prod(wanted) and _only_regrouped(shape, wanted):
        return rows.reshape(len(rows), *wanted), f"reshaped each row from {shape} to {wanted}"
    channels = image_channels(options)
    if channels is None or len(shape) < 2 or shape[0] == channels:
        return rows, None
    is_grey_image = len(shape) == 3 and shape[-1] == 1 and shape[0] > MAX_IMAGE_CHANNELS
    if shape[-1] == channels or is_grey_image:
        if not wanted and _runs_only_as_stored(shape, (shape[-1], *shape[:-1]), options):
            return rows, None
        return rows.movedim(-1, 1), "moved the channels from the last axis to the first"
    takes_images = (wanted and len(wanted) == 3) or (wanted is None and channels == 1)
    if len(shape) == 2 and takes_images:
        if not wanted and _runs_only_as_stored(shape, (1, *shape), options):
            return rows, None
        return rows.unsqueeze(1), "added a channel axis"
    return rows, None


def unflattened(rows: Tensor, options: DataOptions) -> Tensor:
    """Flat rows as channels-last images, if that makes neighbouring pixels clearly more alike."""
    wanted = options.sample_shape or ()
    if len(wanted) != 3 or min(wanted) == 1 or rows.shape[1:] != (math.prod(wanted),):
        return rows

    def roughness(images: Tensor) -> float:
        return sum(float(images.diff(dim=axis).abs().mean()) for axis in (2, 3))

    sample, last = rows[:: len(rows) // 64 + 1].float(), (-1, *wanted[1:], wanted[0])
    first_is, last_is = map(
        roughness, (sample.reshape(-1, *wanted), sample.reshape(last).movedim(3, 1))
    )
    return rows.reshape(last) if last_is < 0.8 * first_is else rows


def _runs_only_as_stored(
    shape: tuple[int, ...], other: tuple[int, ...], options: DataOptions
) -> bool:
    """Whether the model takes only the stored shape, as if it moves or adds the channels itself."""
    accepts = options.accepts
    return bool(accepts and accepts((2, *shape)) and not accepts((2, *other)))


def _only_regrouped(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether the shapes differ only by flattening and axes of size 1, which keep the order."""
    sizes, wanted_sizes = ([size for size in each if size != 1] for each in (shape, wanted))
    return sizes == wanted_sizes or len(sizes) <= 1 or len(wanted_sizes) <= 1
