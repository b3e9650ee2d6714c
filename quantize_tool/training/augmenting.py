"""New inputs from a few, for distillation: the teacher can label anything."""

import torch
from torch import Tensor

from quantize_tool.training.feeding import Sample


def shifted(images: Tensor) -> Tensor:
    """The batch, rolled by up to a fourteenth of each side."""
    reach = [max(1, size // 14) for size in images.shape[2:]]
    offsets = [int(torch.randint(-most, most + 1, ())) for most in reach]
    return images.roll(offsets, tuple(range(2, images.ndim)))


def augment(sample: Sample) -> Sample:
    """Blend half of the rows with another row, and shift images. The result has no labels."""
    share = torch.rand(len(sample)).mul(0.5) * (torch.rand(len(sample)) < 0.5)

    def varied(x: Tensor) -> Tensor:
        if not x.is_floating_point() or len(x) != len(sample) or not x.isfinite().all():
            return x
        x = x.lerp(x.roll(1, 0), share.to(x).reshape(-1, *[1] * (x.ndim - 1)))
        return shifted(x) if x.ndim >= 4 else x

    return Sample({name: varied(x) for name, x in sample.feed.items()}, None)
