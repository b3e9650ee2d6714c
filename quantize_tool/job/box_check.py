"""Check a detector's decoder and the classes of its labels, by what the float model finds."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from quantize_tool.graph.architecture import work_per_row
from quantize_tool.graph.running import Runner
from quantize_tool.inputs import Split
from quantize_tool.inputs.messages import elide
from quantize_tool.job.job import Job
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option
from quantize_tool.tasks.boxes import CLASS, IS_IGNORED, SAME_THING, as_labels, overlaps, real
from quantize_tool.tasks.detection import Detection

#: Multiply-adds of forward passes to spend on each set, and the bounds on its rows.
_WORK, _FEWEST_ROWS, _MOST_ROWS = 4e11, 8, 64
_FEWEST_BOXES = 8
#: Usual suppression leaves no two boxes of a class that overlap more.
_DUPLICATE = 0.8
#: Of the boxes, the share that makes a fault of what would otherwise be a model's own errors.
_MOST = 0.75


@torch.no_grad()
def check_boxes(job: Job, task: Detection, listener: Listener) -> None:
    decoder, runner = task.decoding.decoder, Runner(job.reference)
    if not task.read:
        listener.note(
            f"No gradient passes {decoder.name}, so the fit aims at the raw outputs alone. Written "
            "in torch, it would aim the fit at the boxes."
        )
    rows = int(min(max(_WORK / work_per_row(job.reference), _FEWEST_ROWS), _MOST_ROWS))
    for number, (split, loaded) in enumerate(job.data.items()):
        feeder = job.feeder(loaded.data)
        checks_decoder = not (number or decoder.is_complete)
        if not checks_decoder and task.targets_of(feeder.first) is None:
            continue
        found, labels = list[Tensor](), list[Tensor]()
        for batch in feeder.draw(rows, 0):
            found += map(as_labels, task.values(runner(batch.feed).outputs, batch))
            labels += () if (targets := task.targets_of(batch)) is None else map(real, targets)
        if sum(map(len, found)) < _FEWEST_BOXES:
            continue
        if checks_decoder:
            _check_decoder(found, decoder.name, listener)
        if labels:
            _check_labels(found, labels, job, split, listener)


def _check_decoder(found: Sequence[Tensor], name: str, listener: Listener) -> None:
    corners = torch.cat(list(found))[:, :4]
    is_reversed = (corners[:, 2:] < corners[:, :2]).any(1)
    if corners.max() < 2 or is_reversed.float().mean() > 1 - _MOST:
        listed = ", ".join(f"{x:.3g}" for x in corners[is_reversed.int().argmax()].tolist())
        raise InputError(
            f"{name} gives boxes such as ({listed}). It must give their left, top, right and "
            "bottom, in pixels of the (height, width) that it is called with."
        )
    alike = ((overlaps(x, x) > _DUPLICATE) & (x[:, CLASS, None] == x[:, CLASS]) for x in found)
    if (repeats := sum(int(x.tril(-1).any(1).sum()) for x in alike)) > (1 - _MOST) * len(corners):
        listener.note(
            f"{repeats} of {len(corners)} boxes from {name} repeat another. To score what users "
            "see, suppress them there, as with torchvision.ops.batched_nms."
        )


def _check_labels(
    found: Sequence[Tensor], labels: Sequence[Tensor], job: Job, split: Split, listener: Listener
) -> None:
    pairs: list[tuple[int, int]] = []
    for boxes, wanted in zip(found, labels, strict=True):
        wanted = wanted[wanted[:, IS_IGNORED] == 0]
        if len(boxes) and len(wanted):
            best, which = overlaps(boxes, wanted).max(0)
            classes = torch.stack([wanted[:, CLASS], boxes[which, CLASS]], 1).long()
            pairs += [(label, given) for label, given in classes[best >= SAME_THING].tolist()]
    name, names = job.sources.data_name(split), job.metadata["class_names"] or ()
    if not pairs and sum(map(len, labels)) >= _FEWEST_BOXES:
        listener.note(
            f"None of the float model's boxes lies on one of {name}, among {len(found)} images. "
            "Check the annotations, the preprocessing and the decoding."
        )
    wrong = Counter(pair for pair in pairs if pair[0] != pair[1])
    if len(pairs) >= _FEWEST_BOXES and wrong.total() > _MOST * len(pairs):
        seen = elide(
            f"{repr(names[label]) if label < len(names) else label} as class {given}, not {label}"
            for (label, given), _ in wrong.most_common()
        )
        raise InputError(
            f"The float model finds the boxes of {name}, but gives {wrong.total()} of "
            f"{len(pairs)} another class: {seen}. Name the model's classes in its own order, any "
            f"background included, with {Option('classes')}."
        )
