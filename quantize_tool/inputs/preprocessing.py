"""How pixels become a model's input."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantize_tool.inputs import limits
from quantize_tool.support.errors import InputError


@dataclass(frozen=True)
class ImagePreprocessing:
    """Resize, scale to 0..1, subtract `mean` and divide by `std`, in that order."""

    #: Height and width, or None to leave images at their own size.
    size: tuple[int, int] | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: int | None = None
    #: With a ratio, the image keeps its proportions: it is scaled to cover `size / crop_ratio`
    #: and its centre is cut out. With None it is stretched to `size`.
    crop_ratio: float | None = None
    interpolation: str = "bilinear"

    @property
    def normalises(self) -> bool:
        return any(self.mean) or any(value != 1 for value in self.std)

    def for_channels(self, channels: int) -> "ImagePreprocessing":
        for flag, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (1, channels):
                raise InputError(
                    f"{flag} has {len(values)} values but the images have {channels} channel(s). "
                    "Give one value, or one per channel."
                )
        return replace(self, channels=channels)

    def resize_plan(self, height: int, width: int) -> tuple[tuple[int, int], tuple[slice, slice]]:
        """The size to scale an image to, and the rows and columns to keep of the result."""
        if self.size is None or self.crop_ratio is None:
            return self.size or (height, width), (slice(None), slice(None))
        rows, columns = self.size
        cover = [max(side, int(side / self.crop_ratio + 1e-6)) for side in self.size]
        scale = max(cover[0] / height, cover[1] / width)
        scaled = max(cover[0], int(height * scale)), max(cover[1], int(width * scale))
        limits.check_image("The resized image", *scaled)
        top, left = round((scaled[0] - rows) / 2), round((scaled[1] - columns) / 2)
        return scaled, (slice(top, top + rows), slice(left, left + columns))

    def normalise(self, images: Tensor) -> Tensor:
        """`images` is (rows, channels, ...), in 0..1."""
        shape = (-1, *[1] * (images.dim() - 2))
        return (images - torch.tensor(self.mean).view(shape)) / torch.tensor(self.std).view(shape)

    def metadata(self) -> dict[str, Any]:
        """As JSON, for the ONNX file and the checkpoint."""
        return asdict(self)

    def describe(self) -> str:
        steps = [f"resized to {self.size[0]}x{self.size[1]}"] if self.size else []
        steps.append("scaled to 0..1")
        if self.normalises:
            steps.append(f"normalised with mean {list(self.mean)} and std {list(self.std)}")
        else:
            steps.append("not normalised (--mean and --std do that)")
        return ", ".join(steps)


def merge_preprocessing(
    from_model: ImagePreprocessing | None,
    size: Sequence[int] | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> ImagePreprocessing | None:
    """Lay the flags --resize, --mean and --std over what the model's config says."""
    if size is None and mean is None and std is None:
        return from_model
    merged = from_model or ImagePreprocessing()
    if size is not None:
        if len(size) not in (1, 2) or min(size) < 1:
            raise InputError("--resize takes a positive height and width, such as 224,224.")
        limits.check_image("--resize", size[0], size[-1])
        merged = replace(merged, size=(int(size[0]), int(size[-1])))
    if mean is not None:
        if not mean or not all(math.isfinite(value) for value in mean):
            raise InputError("--mean takes finite numbers, such as 0.485,0.456,0.406.")
        merged = replace(merged, mean=tuple(map(float, mean)))
    if std is not None:
        if not std or not all(0 < value < math.inf for value in std):
            raise InputError("--std takes positive numbers, such as 0.229,0.224,0.225.")
        merged = replace(merged, std=tuple(map(float, std)))
    return merged
