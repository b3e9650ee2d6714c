"""Find out which input axes a captured graph really leaves free."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantize_tool.capture.signature import Feed, resize
from quantize_tool.capture.tracing import Trace

Forward = Callable[[Feed], list[Tensor]]


@dataclass(frozen=True)
class FreeSize:
    """Axes that share one size."""

    axes: tuple[tuple[str, int], ...]
    is_batch: bool
    example: int

    def resized(self, feed: Feed, size: int) -> Feed:
        changed = dict(feed)
        for name, axis in self.axes:
            changed[name] = resize(changed[name], axis, size)
        return changed


def free_sizes(trace: Trace, feed: Feed, batch_axes: Mapping[str, int]) -> list[FreeSize]:
    axes: dict[tuple[bool, int], list[tuple[str, int]]] = {}
    for name, node in zip(feed, trace.input_nodes, strict=True):
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                # Equal sizes move together: a mask is as long as its tokens, an image square.
                key = (axis == batch_axes.get(name), feed[name].shape[axis])
                axes.setdefault(key, []).append((name, axis))
    return [FreeSize(tuple(axes[key]), *key) for key in axes]


def outputs_match(expected: list[Tensor], found: list[Tensor]) -> bool:
    """Whether values match up to rounding. Shapes may differ, as after `squeeze()` on one row."""
    if [tensor.numel() for tensor in expected] != [tensor.numel() for tensor in found]:
        return False
    for left, right in zip(expected, found, strict=True):
        left, right = (t.flatten().float().nan_to_num(0, 0, 0) for t in (left, right))
        if left.numel() and (left - right).abs().max() > 1e-3 * left.abs().max() + 1e-30:
            return False
    return True


def accepts_another(size: FreeSize, feed: Feed, original: Forward) -> bool:
    """False for sizes that only look free, like an image's sides before a flatten and a Linear."""
    for probe in (size.example + 1, size.example // 2, size.example * 2):
        with contextlib.suppress(Exception):
            original(size.resized(feed, probe))
            return True
    return False
