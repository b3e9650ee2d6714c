"""Find the few positions that matter in an output that is nearly all background.

A detector that finds nothing still agrees with the float model on 99% of its anchors.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantize_tool.tasks.clues import Clues
from quantize_tool.tasks.measures import Measure, percent, points
from quantize_tool.tasks.r_squared import weighted_r_squared, with_common_variance

_BACKGROUND_SHARE = 0.85
_FEWEST_POSITIONS = 16
_SCORE_NAMES = ("logit", "score", "cls", "class", "conf", "heat", "objectness")
_VALUE_NAMES = ("box", "bbox", "offset", "landmark", "hidden", "embed", "feature")

FOREGROUND_AGREEMENT = Measure("agreement on the foreground", percent, points(10, 40))
FOREGROUND_R_SQUARED = Measure(
    "R² on the foreground",
    weighted_r_squared,
    points(2, 20),
    "",
    for_some_rows=with_common_variance,
)


@dataclass(frozen=True)
class Foreground:
    """How one output marks positions. Its channels compete, or each passes a threshold alone."""

    output: str
    #: The channels' axis, counted from the end; None if each position has a single score.
    axis: int | None
    #: The class that wins nearly everywhere, where the channels compete.
    background: int | None = None
    #: Otherwise the channels that hold scores. A detector may keep its boxes in the others.
    channels: tuple[int, ...] = ()
    threshold: float = 0.0
    #: Whether every channel is a class or a score.
    has_only_scores: bool = True

    def class_count(self, values: Tensor) -> int:
        return len(self.channels) or values.shape[self.axis or 0]

    def marks(self, values: Tensor) -> Tensor:
        """At each position the class that is marked, or -1 for the background."""
        values = values[..., None] if self.axis is None else values.movedim(self.axis, -1)
        if self.background is not None:
            winners = values.argmax(-1)
            return winners.where(winners != self.background, -1)
        best, winners = values[..., list(self.channels)].max(-1)
        return winners.where(best > self.threshold, -1)


def at_positions(values: Tensor, marked: Tensor) -> Tensor | None:
    """`values` as [*positions, channels], or None if it has other positions than `marked`."""
    if values.ndim == marked.ndim + 1:
        for moved in (values, values.movedim(1, -1)):
            if moved.shape[:-1] == marked.shape:
                return moved
    return None


def find_foreground(clues: Clues) -> Foreground | None:
    values = clues.values
    if values.ndim < 2 or clues.follows_tokens or clues.is_named(*_VALUE_NAMES):
        return None
    axis = _channel_axis(clues)
    has_anchors = clues.first_input.ndim == 4 and clues.is_named(*_SCORE_NAMES[1:])
    if values.ndim == 2 and (clues.softmax_axis is not None or not has_anchors):
        return None
    table = values.reshape(-1, 1) if axis is None else values.movedim(axis, -1).flatten(0, -2)
    if len(table) < _FEWEST_POSITIONS * len(values) or not table.isfinite().all():
        return None
    if clues.softmax_axis is None and (found := _of_scores(clues, table, axis)):
        return found
    return _of_classes(clues, table, axis)


def _channel_axis(clues: Clues) -> int | None:
    shape, image = clues.values.shape, clues.first_input.shape
    if clues.softmax_axis is not None:
        return clues.softmax_axis
    if len(shape) == 2 or (len(image) == 4 and shape[1:] == image[2:]):
        return None
    is_first = len(shape) == len(image) if len(shape) > 3 else 4 * shape[1] <= shape[2]
    return 1 - len(shape) if is_first else -1


def _of_scores(clues: Clues, table: Tensor, axis: int | None) -> Foreground | None:
    def mostly(condition: Tensor) -> Tensor:
        return condition.float().mean(0) >= _BACKGROUND_SHARE

    are_chances = (table.amin(0) >= 0) & (table.amax(0) <= 1) & mostly(table < 0.2)
    # A sigmoid never gives exactly 0, while a dark image or a ReLU mostly does.
    are_chances &= mostly(table > 0)
    are_logits = mostly(table < -1) & (table.median(0).values < -2.5)
    for chosen, threshold in ((are_chances, 0.5), (are_logits, 0.0)):
        # A channel that is mostly high beside such logits is the background class of a softmax.
        has_rival = not threshold and bool(mostly(table > 0).sum() == 1)
        if chosen.any() and not has_rival:
            channels = tuple(torch.where(chosen)[0].tolist())
            return Foreground(clues.name, axis, None, channels, threshold, bool(chosen.all()))
    return None


def _of_classes(clues: Clues, table: Tensor, axis: int | None) -> Foreground | None:
    if table.shape[1] < 2:
        return None
    best, winners = table.topk(2, 1)
    counts = winners[:, 0].bincount()
    is_sure = bool((best[:, 0] - best[:, 1]).median() > 2 and table.min() < 0)
    are_classes = clues.softmax_axis is not None or clues.is_named(*_SCORE_NAMES) or is_sure
    if are_classes and counts.max() >= _BACKGROUND_SHARE * len(table):
        return Foreground(clues.name, axis, int(counts.argmax()))
    return None
