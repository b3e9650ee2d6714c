"""A class for each pixel or voxel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL, FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.clues import Clues
from quantize_tool.tasks.foreground import find_foreground
from quantize_tool.tasks.labels import class_numbers
from quantize_tool.tasks.losses import (
    as_two_classes,
    cross_entropies,
    divergences,
    log_odds,
    masked_mean,
)
from quantize_tool.tasks.measures import AGREEMENT, Measure, Statistics, by_row, points, row_sums
from quantize_tool.tasks.objects import OBJECTS, object_hits
from quantize_tool.tasks.rare import CLASSES, LABELS, Hits, class_overlaps, label_overlaps
from quantize_tool.tasks.task import Shown, Task

#: What mask files hold at pixels without a class, or at the object where they are black and white.
_WHITE = 255
_SMALLEST_SIDE = 4
#: A speck on which the float model is nowhere surer than this, in logits, is no object.
_SURE_MARGIN = 0.5


def _mean_iou(statistics: Tensor) -> float:
    """The mean over the classes that occur, from each row's (intersection, union) by class."""
    intersection, union = statistics.sum(0)
    return 100 * float((intersection / union).nanmean())


def _without_background(statistics: Tensor) -> Tensor | None:
    unions = statistics[:, 1].sum(0)
    if len(unions) < 2 or unions.max() < 0.75 * unions.sum():
        return None
    return statistics[..., torch.arange(len(unions)) != unions.argmax()]


MEAN_IOU = Measure("mean IoU", _mean_iou)
FOREGROUND_IOU = Measure("foreground IoU", _mean_iou, prepare=_without_background)
IOU_AGAINST_FLOAT = replace(MEAN_IOU, name="mean IoU against float", limits=points(10, 35))
_PIXELS = replace(AGREEMENT, limits=None, is_coarse=False)


@dataclass(frozen=True, kw_only=True)
class Segmentation(Task):
    """Masks. Channels compete as classes, or each is a mask of its own, as a single one is."""

    name = "segmentation"
    tolerates_bf16 = True
    harmless_distance = 0.002
    counts_background = False

    channels: int
    #: Counted from the end; None if the output has no axis for its one channel.
    channel_axis: int | None
    #: The number of axes of a mask: 2 for pixels.
    dimensions: int = 2
    channels_compete: bool = True
    white_is_object: bool = False

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        values, pixels = clues.values, clues.first_input
        is_map = values.ndim > 3 or (pixels.ndim == 4 and values.shape[1:] == pixels.shape[2:])
        if not is_map or pixels.ndim < 3 or max(values.shape[-3:-1]) < _SMALLEST_SIDE:
            return 0
        if clues.labels is not None:
            if clues.labels_match:
                is_white = clues.labels_are_among(0, 1, _WHITE, IGNORED_LABEL)
                is_white = is_white and not clues.labels_are_among(0, 1)
                return 1.2 * (clues.has_yes_or_no_labels or is_white)
            is_mask = len(_mask_shape(clues)) == _dimensions(clues)
            return 1.2 * (is_mask and clues.has_whole_labels)
        if values.shape[-1] < _SMALLEST_SIDE and clues.softmax_axis is None:
            return 0
        if clues.softmax_axis is not None or clues.is_named("logits", "mask", "seg"):
            return 1.2
        if values.shape[-2:] == pixels.shape[-2:] and find_foreground(clues):
            return 1.2
        if clues.last_step == "sigmoid":
            return 0.9 * bool(((values - 0.5).abs() > 0.4).float().mean() > 0.9)
        if values.ndim > 3 and values.shape[2:] != pixels.shape[2:]:
            return 0
        return 0.9 * (clues.looks_like_logits or _channels_oppose(clues))

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        values = clues.values
        if values.ndim < 3 or clues.first_input.ndim < 3:
            raise InputError(
                f"Segmentation needs an image and an output of shape [rows, classes, height, "
                f"width], but the output's is {list(values.shape)}."
            )
        dimensions = _dimensions(clues)
        axis: int | None = None
        if values.ndim > dimensions + 1:
            sizes = [tuple(clues.first_input.shape[2:]), _mask_shape(clues)]
            is_last = values.shape[1:-1] in sizes and values.shape[2:] not in sizes
            axis = clues.softmax_axis or (-1 if is_last else 1 - values.ndim)
        channels = 1 if axis is None else values.shape[axis]
        has_own_masks = clues.last_step == "sigmoid" or (
            clues.labels_match and clues.softmax_axis is None and not _are_one_hot(clues, axis)
        )
        task = cls(
            output=clues.name,
            channels=channels,
            channel_axis=axis,
            dimensions=dimensions,
            channels_compete=channels > 1 and not has_own_masks,
            gives_probabilities=clues.gives_probabilities,
            white_is_object=(channels <= 2 or has_own_masks) and clues.labels_are_among(0, _WHITE),
        )
        if clues.labels is not None:
            task._logits_like(values, task.targets(clues.labels), clues.batch)
        return task

    def targets(self, labels: Tensor, rows: Sequence[int] = ()) -> Tensor:
        """[rows, *size], or [rows, channels, *size] where each channel is a mask."""
        if labels.ndim == self.dimensions + 2:
            is_last = self.channel_axis == -1 and labels.shape[-1] in (1, self.channels)
            is_last = is_last and labels.shape[1] not in (1, self.channels)
            labels = labels.movedim(-1, 1) if is_last else labels
            if labels.shape[1] == 1:
                labels = labels[:, 0]
            elif self.channels_compete and labels.shape[1] == self.channels:
                labels = labels.float().argmax(1)
        has_channels = not self.channels_compete and self.channels > 1
        if labels.ndim != self.dimensions + 1 + has_channels:
            raise InputError(
                f"Each label has shape {tuple(labels.shape[1:])}, which is no mask. Give "
                + ("a mask for each channel." if has_channels else "a class for each pixel.")
            )
        labels = labels if labels.is_floating_point() else labels.long()
        if self.channels <= _WHITE:
            labels = labels.where(labels != _WHITE, 1 if self.white_is_object else IGNORED_LABEL)
        if not self.channels_compete:
            labels = labels.where((labels <= 0) | (labels >= 1), labels >= 0.5)
        return class_numbers(labels, self.channels if self.channels_compete else 2, rows)

    def logits(self, values: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """[rows, *size, classes]. A channel that is a mask of its own has two classes."""
        axis = self.channel_axis
        values = (values[:, None] if axis is None else values.movedim(axis, 1)).float()
        if size is not None and tuple(size) != values.shape[2:]:
            mode = ("linear", "bilinear", "trilinear")[self.dimensions - 1]
            values = F.interpolate(values, tuple(size), mode=mode, align_corners=False)
        if self.channels_compete:
            logits = values.clamp(min=1e-12).log() if self.gives_probabilities else values
            return logits.movedim(1, -1)
        odds = (log_odds(values) if self.gives_probabilities else values).squeeze(1)
        return as_two_classes(odds)

    def _logits_like(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Tensor:
        """The logits at the masks' size, as some models give them at a quarter of the image's."""
        size, image = targets.shape[-self.dimensions :], next(iter(batch.feed.values()))
        own = self.logits(values[:1].detach()).shape[-self.dimensions - 1 : -1]
        if size not in (own, image.shape[-self.dimensions :], image.shape[1:-1]):
            sizes = ("x".join(map(str, x)) for x in (size, image.shape[-self.dimensions :], own))
            raise InputError(
                "The masks are {}, but the images are {} and the model's output is {}. Give each "
                "mask the size of its image.".format(*sizes)
            )
        return self.logits(values, size)

    def loss(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Tensor:
        logits = self._logits_like(values, targets, batch)
        return masked_mean(cross_entropies(logits, targets), targets != IGNORED_LABEL)

    def distance(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, temperature: float
    ) -> Tensor:
        divergence = divergences(self.logits(values), self.logits(expected), temperature).mean()
        if self.is_certain:
            return divergence
        return divergence + super().distance(values, expected, batch, temperature)

    def masks(self, values: Tensor) -> Tensor:
        return self.logits(values).argmax(-1)

    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        overlaps = self._overlaps(self._logits_like(values, targets, batch).argmax(-1), targets)
        return {MEAN_IOU: overlaps} | ({FOREGROUND_IOU: overlaps} if self.channels_compete else {})

    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        found, wanted = self.masks(values), self.masks(expected)
        return {
            IOU_AGAINST_FLOAT: self._overlaps(found, wanted),
            _PIXELS: row_sums(found == wanted),
        }

    def hits(
        self, values: Tensor, expected: Tensor, targets: Tensor | None, batch: FeedBatch
    ) -> Hits:
        size = None if targets is None else targets.shape[-self.dimensions :]
        best, classes = self.logits(expected, size).topk(2)
        masks = self.logits(values, size).argmax(-1), classes[..., 0]
        truth = masks[1] if targets is None else targets
        marked = best[..., 0] - best[..., 1] > _SURE_MARGIN if targets is None else truth >= 0
        background = truth.clamp(min=0).flatten().bincount().argmax() * self.channels_compete
        kind = CLASSES if self.channels_compete else LABELS
        return {
            kind: (self._overlaps(masks[0], truth), self._overlaps(masks[1], truth)),
            OBJECTS: object_hits(masks, truth, marked & (truth != background), self.dimensions),
        }

    def changes(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Tensor:
        return by_row(self.masks(values) != self.masks(expected)).float().mean(1).cpu()

    def shown(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, name_of: Callable[[int], str]
    ) -> tuple[Shown, Shown]:
        def mask(x: Tensor) -> Tensor:
            masks = self.masks(x)[0]
            if masks.ndim > self.dimensions:
                masks = torch.cat([torch.zeros_like(masks[:1]), masks]).argmax(0)
            return masks[len(masks) // 2] if masks.ndim == 3 else masks.reshape(-1, masks.shape[-1])

        return mask(values), mask(expected)

    def _overlaps(self, found: Tensor, wanted: Tensor) -> Tensor:
        """Each row's (intersection, union) by class. A mask of its own counts only its object."""
        if self.channels_compete:
            return class_overlaps(found, wanted, self.channels)
        objects = (found == 1) & (wanted != IGNORED_LABEL), wanted == 1
        return label_overlaps(*(x.reshape(len(x), self.channels, -1).mT for x in objects))


def _dimensions(clues: Clues) -> int:
    values, pixels = clues.values, clues.first_input
    has_no_channels = values.ndim == 3 and (pixels.ndim == 4 or values.shape == pixels.shape)
    return 2 if has_no_channels else values.ndim - 2


def _mask_shape(clues: Clues) -> tuple[int, ...]:
    shape = clues.label_shape
    return shape[1:] if len(shape) > _dimensions(clues) and shape[0] == 1 else shape


def _are_one_hot(clues: Clues, axis: int | None) -> bool:
    labels = clues.labels
    return axis is not None and labels is not None and bool((labels.sum(axis) == 1).all())


def _channels_oppose(clues: Clues) -> bool:
    """Whether one channel rises where others fall, as classes do and a picture's colours do not."""
    values = clues.values
    if values.ndim < 4 or values.shape[1] < 2:
        return False
    channels = values.movedim(1, 0).flatten(1)
    return bool(channels.mean(0).var() < 0.7 * channels.var(1).mean() / len(channels))
