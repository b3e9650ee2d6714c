"""How pixels become a model's input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from quantize_tool.inputs import limits
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option


@dataclass(frozen=True)
class LibraryTransform:
    """What timm, torchvision or transformers itself does to an image for one model."""

    apply: Callable[[Image.Image], Tensor]
    #: The same in our terms. Once an option changes those, the transform no longer applies.
    described: "ImagePreprocessing"
    #: False if our terms only come near it, as when it pads on one side.
    is_exact: bool = True
    #: True if it scales without cropping, so that the size follows the image's proportions.
    size_varies: bool = False


@dataclass(frozen=True)
class ImagePreprocessing:
    """Resize, scale to 0..1, subtract `mean` and divide by `std`, in that order."""

    #: Height and width, or None to leave images at their own size.
    size: tuple[int, int] | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: int | None = None
    #: With a ratio, the image is scaled to `size / crop_ratio` in the way of `fit`, and its centre
    #: is cut out. With None it is stretched to `size`.
    crop_ratio: float | None = None
    interpolation: str = "bilinear"
    #: `cover` and `pad` keep the image's proportions. `pad` fills the rest with the mean. `within`
    #: keeps them too, and needs no ratio: the two sides of `size` bound the shorter and the longer.
    fit: Literal["cover", "stretch", "pad", "within"] = "cover"
    #: True if the channels are reversed before they are normalised.
    bgr: bool = False
    #: True if masks count their classes from 1, and 0 marks pixels to ignore.
    masks_count_from_one: bool = False
    library: LibraryTransform | None = field(default=None, compare=False, repr=False)

    def done_by(
        self, apply: Callable[[Image.Image], Tensor], **facts: bool
    ) -> "ImagePreprocessing":
        return replace(self, library=LibraryTransform(apply, replace(self, library=None), **facts))

    @property
    def transform(self) -> LibraryTransform | None:
        """The library's own, unless an option has overridden part of it."""
        return self.library if self.library and self.library.described == self else None

    @property
    def normalises(self) -> bool:
        return any(self.mean) or any(value != 1 for value in self.std)

    def for_channels(self, channels: int) -> "ImagePreprocessing":
        for option, values in ((str(Option("mean")), self.mean), (str(Option("std")), self.std)):
            if len(values) not in (1, channels):
                raise InputError(
                    f"{option} has {len(values)} values but the images have {channels} channel(s). "
                    "Give one value, or one per channel."
                )
        return replace(self, channels=channels)

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """The size to scale an image to, before `centred`."""
        if self.size and self.fit == "within":
            scale = min(min(self.size) / min(height, width), max(self.size) / max(height, width))
            return max(round(height * scale), 1), max(round(width * scale), 1)
        if self.size is None or self.crop_ratio is None:
            return self.size or (height, width)
        rows, columns = (max(side, int(side / self.crop_ratio + 1e-6)) for side in self.size)
        if self.fit == "stretch":
            return rows, columns
        if self.fit == "pad":
            scale = min(rows / height, columns / width)
            return max(round(height * scale), 1), max(round(width * scale), 1)
        scale = max(rows / height, columns / width)
        scaled = max(rows, int(height * scale)), max(columns, int(width * scale))
        limits.check_image("The resized image", *scaled)
        return scaled

    def centred(self, images: Tensor, fill: float = 0) -> Tensor:
        """Cut or pad the last two axes to `size`."""
        if self.fit == "within":
            return images
        margins = []
        for side, wanted in zip(images.shape[:-3:-1], (self.size or ())[::-1], strict=False):
            before = (wanted - side) // 2 if wanted > side else -round((side - wanted) / 2)
            margins += [before, wanted - side - before]
        return functional.pad(images, margins, value=fill) if any(margins) else images

    def normalise(self, images: Tensor) -> Tensor:
        """Subtract the mean and divide by `std`. `images` is (rows, channels, ...), in 0..1."""
        shape = (-1, *[1] * (images.dim() - 2))
        images = images.flip(1) if self.bgr else images
        return (images - torch.tensor(self.mean).view(shape)) / torch.tensor(self.std).view(shape)

    def metadata(self) -> dict[str, Any]:
        """The fields as JSON, for the ONNX file and the checkpoint. Two appear only if needed."""
        keys = "size", "mean", "std", "channels", "crop_ratio", "interpolation"
        fields = {key: getattr(self, key) for key in keys}
        if self.transform and not self.transform.is_exact:
            fields["fit"] = "other"
        elif self.fit == "within" or (self.crop_ratio and self.fit != "cover"):
            fields["fit"] = self.fit
        return fields | ({"bgr": True} if self.bgr else {})

    def describe(self) -> str:
        steps = [f"resized to {self.size[0]}x{self.size[1]}"] if self.size else []
        if self.size and self.fit == "within":
            steps = [
                f"resized in proportion to sides of at most {min(self.size)} and {max(self.size)}"
            ]
        elif self.size and self.crop_ratio and self.fit == "pad":
            steps = [f"resized in proportion and padded to {self.size[0]}x{self.size[1]}"]
        steps += ["turned to BGR"] * self.bgr + ["scaled to 0..1"]
        if self.normalises:
            mean, std = ([float(f"{v:.6g}") for v in values] for values in (self.mean, self.std))
            steps.append(f"normalised with mean {mean} and std {std}")
        else:
            steps.append(f"not normalised ({Option('mean')} and {Option('std')} do that)")
        return ", ".join(steps)


def merge_preprocessing(
    from_model: ImagePreprocessing | None,
    size: Sequence[int] | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    channel_order: str | None = None,
) -> ImagePreprocessing | None:
    """Lay `resize`, `mean`, `std` and `channel_order` over what the model's config says."""
    if size is None and mean is None and std is None and channel_order is None:
        return from_model
    merged = from_model or ImagePreprocessing()
    if size is not None:
        if len(size) not in (1, 2) or min(size) < 1:
            raise InputError(
                f"{Option('resize')} takes a positive height and width, such as 224,224."
            )
        limits.check_image(str(Option("resize")), size[0], size[-1])
        merged = replace(merged, size=(int(size[0]), int(size[-1])))
    if mean is not None:
        if not mean or not all(math.isfinite(value) for value in mean):
            raise InputError(f"{Option('mean')} takes finite numbers, such as 0.485,0.456,0.406.")
        merged = replace(merged, mean=tuple(map(float, mean)))
    if std is not None:
        if not std or not all(0 < value < math.inf for value in std):
            raise InputError(f"{Option('std')} takes positive numbers, such as 0.229,0.224,0.225.")
        merged = replace(merged, std=tuple(map(float, std)))
    if channel_order is not None:
        if channel_order.lower() not in ("rgb", "bgr"):
            raise InputError(f"{Option('channel_order')} takes rgb or bgr, not {channel_order}.")
        merged = replace(merged, bgr=channel_order.lower() == "bgr")
    return merged
