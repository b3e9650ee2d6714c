"""Detection: boxes with a class and a score, as they are after decoding and suppression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option
from quantize_tool.tasks.boxes import (
    CLASS,
    IS_IGNORED,
    are_found,
    areas,
    as_labels,
    padded,
    real,
)
from quantize_tool.tasks.boxes_picture import with_boxes
from quantize_tool.tasks.boxes_precision import mean_average_precision, precision_at_half, record_of
from quantize_tool.tasks.clues import Clues
from quantize_tool.tasks.detection_decoding import Decoding, pictures_in
from quantize_tool.tasks.detection_distance import distance_on_boxes
from quantize_tool.tasks.labels import refuse_labels
from quantize_tool.tasks.measures import Measure, Statistics, percent, points
from quantize_tool.tasks.rare import Hits, PartKind
from quantize_tool.tasks.task import Outputs, Shown, Task

MEAN_PRECISION = Measure("box mAP", mean_average_precision)
PRECISION_AT_HALF = Measure("box mAP at IoU 0.5", precision_at_half, None)
FOUND_AGAIN = Measure("share of boxes found again", percent, points(10, 40), is_coarse=True)
CONFIRMED = Measure("share of boxes that float finds too", percent, points(10, 40), is_coarse=True)
PRECISION_ON_FLOAT = Measure("box mAP on float's boxes", mean_average_precision, None)

#: COCO's sizes, by the least area of each, here in pixels of the model's input.
_SIZES = {"small": 0, "medium": 32**2, "large": 96**2}
_FOUND_BY_SIZE = [Measure(f"share of {size} boxes found again", percent, None) for size in _SIZES]
_RECALL = ("recall of", "recall of")
BOX_SIZES = PartKind("boxes of size", names=tuple(_SIZES), measures=_RECALL)
BOX_CLASSES = PartKind("class", "classes", measures=_RECALL)
#: Under 1, which leaves a raw output without a say in the verdict: its boxes speak for it.
_DECODED_WEIGHT = 0.5


@dataclass(frozen=True, kw_only=True)
class Detection(Task):
    """Its output is none of the model's, but the boxes that are decoded from them."""

    name: ClassVar[str] = "detection"
    trains_on_labels: ClassVar[bool] = False

    decoding: Decoding
    #: The task of the raw outputs. Its distance covers what is too faint to be decoded.
    raw: Task
    #: The outputs that the boxes depend on. Empty if no gradient passes the decoder.
    read: frozenset[str]

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        """No output shows it. A model is a detector if it has a decoder: see `decoded`."""
        return 0

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        raise InputError(
            "The model has no processor of its own that turns its outputs into boxes. Name a "
            f"function that does, with {Option('decode', 'FILE.py:NAME')}."
        )

    @classmethod
    def decoded(
        cls, raw: Task, decoding: Decoding, outputs: Outputs, batch: FeedBatch, has_own_labels: bool
    ) -> Self:
        """The task of a model whose outputs on this batch would otherwise have the task `raw`.

        `has_own_labels`: the user's own loss or metric reads the labels, which may be no boxes.
        """
        decoding(outputs, batch)  # So that a fault shows now.
        read = decoding.outputs_read(outputs, batch)
        if read and decoding.decoder.is_complete:
            why = "the boxes do not depend on it"
            others = (t if t.output in read else replace(t, why_idle=why) for t in raw.others)
            foregrounds = tuple(found for found in raw.foregrounds if found.output in read)
            raw = replace(raw, others=tuple(others), foregrounds=foregrounds)
        parts = [replace(raw, others=(), foregrounds=()), *raw.others]
        task = cls(output="detections", decoding=decoding, raw=raw, read=read)
        if has_own_labels and batch.labels is not None:
            try:
                task.targets(batch.labels)
            except InputError:
                task = replace(task, reads_labels=False)
        if all(part.why_idle or part.output in read for part in parts):
            return replace(task, others=tuple(part for part in parts if part.why_idle))
        # Further outputs, such as landmarks, are scored where the raw scores mark something.
        decoded = read or {found.output for found in raw.foregrounds}
        parts = [replace(t, weight=_DECODED_WEIGHT) if t.output in decoded else t for t in parts]
        return replace(task, others=tuple(parts), foregrounds=raw.foregrounds)

    def values(self, outputs: Outputs, batch: FeedBatch) -> Tensor:
        with torch.no_grad():
            return padded(self.decoding(outputs, batch)).cpu()

    def targets(self, labels: Tensor, rows: Sequence[int] = ()) -> Tensor:
        if labels.ndim != 3 or labels.shape[2] not in (5, 6):
            raise InputError(
                f"Each label has shape {tuple(labels.shape[1:])}, but a detector's has a row for "
                "each box: left, top, right and bottom in pixels of the input, and the class. Pad "
                "with rows of -1, or leave the labels out."
            )
        labels = F.pad(labels.float().cpu(), (0, 6 - labels.shape[2]))
        classes, corners = labels[..., CLASS], labels[..., 2:4]
        refuse_labels(classes, classes % 1 != 0, rows, "a box's fifth number is its class.")
        is_reversed = (corners < labels[..., :2]) & (classes >= 0)[..., None]
        reason = "a box's right and bottom must lie beyond its left and top. Give corners."
        refuse_labels(corners, is_reversed, rows, reason)
        return labels

    def loss(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Tensor:
        raise NotImplementedError("Boxes are for scoring alone.")

    def distillation_loss(
        self, student: Outputs, teacher: Outputs, batch: FeedBatch, temperature: float = 1.0
    ) -> Tensor:
        distance = self.raw.distillation_loss(student, teacher, batch, temperature)
        if not self.read:
            return distance
        return distance + distance_on_boxes(
            self.decoding, self.read, student, teacher, batch, temperature
        )

    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        pairs = zip(map(real, values), map(real, targets), strict=True)
        records = torch.stack([record_of(*pair) for pair in pairs])
        return {MEAN_PRECISION: records, PRECISION_AT_HALF: records}

    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        by_size = _recalls(values, _as_labels(expected), _size_numbers, len(_SIZES))
        confirmed = _recalls(expected, _as_labels(values), _size_numbers, len(_SIZES))
        on_float = self.against_labels(values, _as_labels(expected), batch)
        return {
            FOUND_AGAIN: by_size.sum(2),
            CONFIRMED: confirmed.sum(2),
            PRECISION_ON_FLOAT: on_float[MEAN_PRECISION],
            **dict(zip(_FOUND_BY_SIZE, by_size.unbind(2), strict=True)),
        }

    def hits(
        self, values: Tensor, expected: Tensor, targets: Tensor | None, batch: FeedBatch
    ) -> Hits:
        wanted = _as_labels(expected) if targets is None else targets
        classes = int(max([len(self.class_names) - 1, 0, *wanted[..., CLASS].flatten().tolist()]))
        kinds = {
            BOX_SIZES: (_size_numbers, len(_SIZES)),
            BOX_CLASSES: (_class_numbers, classes + 1),
        }
        return {
            kind: (_recalls(values, wanted, *sorting), _recalls(expected, wanted, *sorting))
            for kind, sorting in kinds.items()
        }

    def changes(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Tensor:
        """The boxes that only one of the two models finds."""
        found = self.against_float(values, expected, batch)
        hits, counts = (found[FOUND_AGAIN] + found[CONFIRMED]).unbind(1)
        return counts - hits

    def shown(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, name_of: Callable[[int], str]
    ) -> tuple[Shown, Shown]:
        pixels = pictures_in(batch)[0]
        return with_boxes(pixels, values[0], name_of), with_boxes(pixels, expected[0], name_of)

    def chance(self) -> float:
        return 0


def _as_labels(found: Tensor) -> Tensor:
    return padded([as_labels(image) for image in found])


def _size_numbers(boxes: Tensor) -> Tensor:
    return torch.bucketize(areas(boxes), torch.tensor([*_SIZES.values()][1:]), right=True)


def _class_numbers(boxes: Tensor) -> Tensor:
    return boxes[:, CLASS].long()


def _recalls(found: Tensor, wanted: Tensor, sort: Callable[[Tensor], Tensor], kinds: int) -> Tensor:
    """[images, (boxes found, boxes), kinds], where `sort` gives each wanted box its kind."""
    sums = torch.zeros(len(found), 2, kinds, dtype=torch.float64)
    for row, boxes in enumerate(map(real, wanted)):
        counts = boxes[:, IS_IGNORED] == 0
        hits = torch.stack([are_found(found[row], boxes) & counts, counts])
        sums[row].index_add_(1, sort(boxes), hits.double())
    return sums
