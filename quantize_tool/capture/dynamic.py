"""Find out which input axes a captured graph really leaves free."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantize_tool.capture.signature import Feed, resize
from quantize_tool.capture.tracing import Trace

#: Sizes beyond this are not tried, as a single run could exhaust memory.
_LARGEST_PROBE = 1 << 22
Forward = Callable[[Feed], list[Tensor]]


@dataclass(frozen=True)
class FreeSize:
    """Axes that share one size, and the bounds that the model's code put on it."""

    axes: tuple[tuple[str, int], ...]
    is_batch: bool
    example: int
    lowest: int
    highest: int | None

    def resized(self, feed: Feed, size: int) -> Feed:
        changed = dict(feed)
        for name, axis in self.axes:
            changed[name] = resize(changed[name], axis, size)
        return changed

    def probes(self) -> Iterator[int]:
        """A branch on the size shows at the next size, or just past a bound."""
        yield self.example + 1
        yield self.lowest - 1
        if self.highest is not None:
            yield self.highest + 1


def free_sizes(trace: Trace, feed: Feed, batch_axes: Mapping[str, int]) -> list[FreeSize]:
    axes: dict[tuple[bool, int], list[tuple[str, int]]] = {}
    bounds: dict[tuple[bool, int], tuple[int, int | None]] = {}
    for name, node in zip(feed, trace.input_nodes, strict=True):
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                # Equal sizes move together: a mask is as long as its tokens, an image square.
                key = (axis == batch_axes.get(name), feed[name].shape[axis])
                axes.setdefault(key, []).append((name, axis))
                assert size.node.shape_env is not None
                span = size.node.shape_env.bound_sympy(size.node.expr)
                upper = int(span.upper) if span.upper < _LARGEST_PROBE else None
                lowest, highest = bounds.get(key, (2, None))
                limits = [limit for limit in (highest, upper) if limit is not None]
                bounds[key] = max(lowest, int(span.lower)), min(limits, default=None)
    return [FreeSize(tuple(axes[key]), *key, *bounds[key]) for key in axes]


def outputs_match(expected: list[Tensor], found: list[Tensor]) -> bool:
    """Whether values match up to rounding. Shapes may differ, as after `squeeze()` on one row."""
    if [tensor.numel() for tensor in expected] != [tensor.numel() for tensor in found]:
        return False
    for left, right in zip(expected, found, strict=True):
        left, right = (t.flatten().float().nan_to_num(0, 0, 0) for t in (left, right))
        if left.numel() and (left - right).abs().max() > 1e-3 * left.abs().max() + 1e-30:
            return False
    return True


def first_disagreement(
    size: FreeSize, feed: Feed, original: Forward, captured: Forward
) -> int | None:
    """A size that the model accepts and for which the graph computes something else."""
    elements = max(tensor.numel() for tensor in feed.values())
    for probe in size.probes():
        if probe > size.example + 1 and (
            probe > 4097 or elements * (probe / size.example) ** len(size.axes) > _LARGEST_PROBE
        ):
            continue
        changed = size.resized(feed, probe)
        try:
            expected = original(changed)
        except Exception:  # The model itself does not take this size.
            continue
        try:
            if not outputs_match(expected, captured(changed)):
                return probe
        except (RuntimeError, IndexError, ValueError):
            return probe
    return None


def accepts_another(size: FreeSize, feed: Feed, original: Forward) -> bool:
    """False for sizes that only look free, like an image's sides before a flatten and a Linear."""
    for probe in (size.example + 1, size.example // 2, size.example * 2):
        with contextlib.suppress(Exception):
            original(size.resized(feed, probe))
            return True
    return False
