"""How far another model moves the scores and the boxes of what the float model finds.

Two models' decoded boxes cannot be paired smoothly, as a box appears at a threshold. So only the
float model's outputs are decoded, and the decoder's derivative carries the difference between the
raw outputs over to those boxes. That serves any decoder, and covers its near misses too.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.boxes import CORNERS, SCORE
from quantize_tool.tasks.detection_decoding import Decoding
from quantize_tool.tasks.losses import binary_divergences, log_odds, squared_error
from quantize_tool.tasks.task import Outputs

#: All edges off by a tenth of the box's side then cost what a score at 0.5 does for one logit.
_BOX_WEIGHT = 12.0
#: Divides the sum over an image's boxes. A mean would count a crowded image's boxes for less.
_USUAL_BOXES = 8
#: In pixels. No edge is wanted more exactly than that of a box this small.
_SMALLEST_SIDE = 8.0


def distance_on_boxes(
    decoding: Decoding,
    read: Collection[str],
    student: Outputs,
    teacher: Outputs,
    batch: FeedBatch,
    temperature: float,
) -> Tensor:
    """`read` names the outputs that the decoder reads."""
    student, teacher, names = decoding.named(student), decoding.named(teacher), sorted(read)

    def decoded(*raw: Tensor) -> tuple[Tensor, Tensor]:
        boxes = torch.cat(decoding({**teacher, **dict(zip(names, raw, strict=True))}, batch))
        return boxes[:, CORNERS], log_odds(boxes[:, SCORE])

    changes = tuple((student[n] - teacher[n].detach()).nan_to_num(0, 0, 0) for n in names)
    (corners, logits), (shifts, logit_shifts) = torch.autograd.functional.jvp(
        decoded,
        tuple(teacher[name].detach() for name in names),
        changes,
        create_graph=any(change.requires_grad for change in changes),
    )
    corners, logits = corners.detach(), logits.detach()
    if not len(logits):
        return changes[0].new_zeros(())
    sides = (corners[:, 2:] - corners[:, :2]).clamp(min=_SMALLEST_SIDE).repeat(1, 2)
    shifts = shifts / sides * logits.sigmoid().sqrt()[:, None]
    of_scores = binary_divergences(logits + logit_shifts, logits, temperature).mean()
    of_edges = _BOX_WEIGHT * squared_error(shifts, torch.zeros_like(shifts))
    total: Tensor = (of_scores + of_edges) * len(logits) / (len(batch) * _USUAL_BOXES)
    return total
