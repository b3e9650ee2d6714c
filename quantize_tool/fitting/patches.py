"""The input vectors that a layer multiplies by its weight rows, sampled from one batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.capture.nodes import arguments, example_shape, op_name
from quantize_tool.capture.site import Call, Site
from quantize_tool.fitting.error_weights import ErrorWeights
from quantize_tool.fitting.statistics import Patches


@dataclass(frozen=True)
class _Pick:
    """Some positions along one axis. With `mixing`, weighted sums of all of them instead."""

    chosen: Tensor
    mixing: Tensor | None

    def __call__(self, x: Tensor, axis: int) -> Tensor:
        if self.mixing is not None:
            return torch.movedim(torch.tensordot(self.mixing.to(x), x, ([1], [axis])), 0, axis)
        is_all = len(self.chosen) == x.shape[axis]
        return x if is_all else x.index_select(axis, self.chosen.to(x.device))


@dataclass(frozen=True)
class Sampler:
    """Samples the patches of a layer whose weight has the shape `kernel` after its channel axes."""

    kernel: tuple[int, ...]
    #: The operator's arguments.
    named: Mapping[str, Any]
    transposed: bool = False
    weights: ErrorWeights | None = None

    def __call__(
        self,
        x: Tensor,
        most: int,
        generator: torch.Generator,
        wanted: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Patches:
        """About `most` patches, spread over all of the batch. `mask` is 0 for padding tokens."""
        x, wanted = self._channels_last(x), None if wanted is None else self._channels_last(wanted)
        axes = range(1, x.ndim - 1)
        x = self._padded(x) if self.kernel else x
        sizes = [self._windows(x, axis).shape[axis] for axis in axes]
        ones = x.new_ones(len(x), *sizes, 1)
        if mask is not None and not self.kernel and _is_mask_of(mask, ones):
            ones = (mask != 0).to(x).view_as(ones)
            x, wanted = x * ones, None if wanted is None else wanted * ones
        worth = float(ones.sum())
        share = min(1.0, most / max(worth, 1))
        for axis, size in zip(axes, sizes, strict=True):
            pick = self._pick(axis, size, math.ceil(size * share ** (1 / len(axes))), generator)
            x, ones = pick(self._windows(x, axis), axis), pick(ones, axis)
            wanted = None if wanted is None else pick(wanted, axis)
            independent = self.weights.independent(axis, size) if self.weights else size
            worth *= min(independent, len(pick.chosen)) / size
        kept = ones.flatten().nonzero()[:, 0]
        if not axes and len(kept) > most:
            kept = kept[torch.randperm(len(kept), generator=generator)[:most].to(kept.device)]
            worth = most

        def by_group(values: Tensor) -> Tensor:
            rows = values.reshape(ones.numel(), self.named.get("groups", 1), -1)
            return (rows if len(kept) == len(rows) else rows[kept]).transpose(0, 1)

        wanted = None if wanted is None else by_group(wanted)
        return Patches(by_group(x), ones.flatten()[kept], worth, wanted)

    def by_row(self, x: Tensor, outputs: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """A copy of all patches, and the outputs, as `[groups, rows, positions, values]`.

        Patches copy faster with their channels last. The third result restores the weight's order.
        """
        groups, order = self.named.get("groups", 1), None
        if self.kernel:
            x, outputs = self._padded(x.movedim(1, -1)), outputs.movedim(1, -1)
            for axis in range(1, 1 + len(self.kernel)):
                x = self._windows(x, axis)
            x = torch.unflatten(x.movedim(1 + len(self.kernel), -1), -1, (groups, -1))
            places = torch.arange(math.prod(self.kernel) * x.shape[-1], device=x.device)
            x, order = x.movedim(-2, 0), places.view(-1, x.shape[-1]).T.flatten()
        else:
            x = x[None]
        positions = outputs.numel() // outputs.shape[-1]
        # Tokens that were routed or packed no longer show their row, and each counts alone.
        rows = rows if positions % rows == 0 else positions
        x = x.clone(memory_format=torch.contiguous_format).view(groups, rows, positions // rows, -1)
        outputs = outputs.reshape(rows, positions // rows, groups, -1).movedim(2, 0)
        return x, outputs, order

    def depthwise_gradients(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's gradient of the weight, `[channels, rows, taps]`, and that of the bias.

        Tap by tap, which is many times faster than copying such short patches.
        """
        x, gradient = self._padded(x.movedim(1, -1)), gradient.movedim(1, -1).contiguous()
        axes = tuple(range(1, 1 + len(self.kernel)))
        for axis in axes:
            x = self._windows(x, axis)
        taps = (x[(*[slice(None)] * gradient.ndim, *tap)] for tap in np.ndindex(self.kernel))
        sums = [(gradient * tap).sum(axes, dtype=torch.float32).T for tap in taps]
        return torch.stack(sums, 2), gradient.sum(axes, dtype=torch.float32).T

    def _channels_last(self, x: Tensor) -> Tensor:
        return (x.movedim(1, -1) if self.kernel else x if x.ndim > 1 else x[None]).float()

    def _pick(self, axis: int, size: int, count: int, generator: torch.Generator) -> _Pick:
        root = self.weights.root(axis, size) if self.weights else None
        if root is None:
            return _Pick(torch.randperm(size, generator=generator)[:count].sort().values, None)
        # Positions that matter more are likelier to be drawn, and then count for less.
        importance = root.square().sum(1)
        chance = (count * importance / importance.sum()).clamp(max=1)
        chance = torch.ones(size) if count == size else chance
        marks = (chance.cumsum(0) + torch.rand((), generator=generator)).floor()
        chosen = marks.diff(prepend=torch.zeros(1)).nonzero()[:, 0]
        chosen = chosen if len(chosen) else chance.argmax()[None]
        return _Pick(chosen, root[chosen] / chance[chosen, None].sqrt())

    def _along(self, name: str, axis: int) -> int:
        values: Sequence[int] = self.named[name]
        return int(values[(axis - 1) % len(values)])

    def _span(self, axis: int) -> int:
        return self._along("dilation", axis) * (self.kernel[axis - 1] - 1) + 1

    def _padded(self, x: Tensor) -> Tensor:
        pads = [0, 0]
        for axis in reversed(range(1, x.ndim - 1)):
            span, padding = self._span(axis), self.named["padding"]
            if isinstance(padding, str):
                pads += [(span - 1) // 2, span // 2] if padding == "same" else [0, 0]
            elif self.transposed:
                # It is a plain convolution, with the kernel reversed, of the input with gaps.
                gaps, margin = self._along("stride", axis) - 1, span - 1
                x = torch.stack([x, *[torch.zeros_like(x)] * gaps], axis + 1)
                x, margin = x.flatten(axis, axis + 1), margin - self._along("padding", axis)
                pads += [margin, margin + self._along("output_padding", axis) - gaps]
            else:
                pads += [self._along("padding", axis)] * 2
        return F.pad(x, pads)

    def _windows(self, x: Tensor, axis: int) -> Tensor:
        """The input with each position's taps along this axis on a new last axis."""
        if not self.kernel:
            return x
        stride = 1 if self.transposed else self._along("stride", axis)
        taps = x.unfold(axis, self._span(axis), stride)[..., :: self._along("dilation", axis)]
        return taps.flip(-1) if self.transposed else taps


def sampler_for(call: Call, site: Site, weights: ErrorWeights | None = None) -> Sampler | None:
    """A sampler of the call's input, if it multiplies patches by the site's rows as they are."""
    named, shape = arguments(call.node), example_shape(call.operand)
    is_transposed = call.role.kind == "transposed conv"
    is_whole = shape in (site.shape, site.shape[::-1]) and site.channel_axis is not None
    if not is_whole or call.name not in site.input_layouts or site.computed:
        return None
    if shape[call.role.channel_axis] != site.channels or (is_transposed and named["groups"] != 1):
        return None
    is_plain = named.get("alpha", 1) == named.get("beta", 1) == 1
    return Sampler(shape[2:], named, is_transposed, weights) if is_plain else None


def is_lookup(call: Call) -> bool:
    return op_name(call.node) == "embedding" and call.operand is call.root


def _is_mask_of(mask: Tensor, ones: Tensor) -> bool:
    return mask.shape == ones.shape[:-1] or (ones.ndim == 2 and mask.numel() == len(ones))
