"""The input vectors that a layer multiplies by its weight rows."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def patches(
    x: Tensor, weight_shape: tuple[int, ...], named: Mapping[str, Any], most: int
) -> Tensor:
    """`[groups, rows, length]`: at most `most` rows, the same ones for tensors of one shape.

    `named` holds the operator's arguments.
    """
    kernel = weight_shape[2:]
    windows = _windows(x, kernel, named) if kernel else x.reshape(-1, x.shape[-1])
    positions = windows.shape[: 1 + len(kernel)]
    chosen = torch.randperm(positions.numel(), generator=torch.Generator().manual_seed(0))[:most]
    rows = windows[torch.unravel_index(chosen.to(x.device), positions)]
    return rows.reshape(len(rows), named.get("groups", 1), -1).transpose(0, 1).float()


def _windows(x: Tensor, kernel: tuple[int, ...], named: Mapping[str, Any]) -> Tensor:
    """A view `[batch, *positions, channels, *kernel]`."""

    def along(name: str, axis: int) -> int:
        return int(named[name][axis % len(named[name])])

    spans = [along("dilation", axis) * (size - 1) + 1 for axis, size in enumerate(kernel)]
    pads: list[int] = []
    for axis, span in reversed(list(enumerate(spans))):
        if isinstance(named["padding"], str):
            pads += [(span - 1) // 2, span // 2] if named["padding"] == "same" else [0, 0]
        else:
            pads += [along("padding", axis)] * 2
    x = F.pad(x, pads)
    for axis, span in enumerate(spans):
        x = x.unfold(2 + axis, span, along("stride", axis))[..., :: along("dilation", axis)]
    return x.movedim(1, 1 + len(kernel))
