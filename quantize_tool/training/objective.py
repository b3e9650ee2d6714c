"""The training loss: labels, the teacher's outputs and the teacher's features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.running import ForwardPass, structured
from quantize_tool.support.batches import PADDING_MASK, FeedBatch
from quantize_tool.tasks.losses import TEMPERATURE, relative_error
from quantize_tool.tasks.task import Task

#: High, as fitting the outputs alone to a small set forgets what the float model learnt.
_FEATURE_WEIGHT = 10.0


@dataclass(frozen=True)
class Objective:
    task: Task
    label_weight: float
    teacher_weight: float
    #: The operators whose values are matched with the teacher's.
    features: tuple[str, ...] = ()
    user_loss: Callable[[Any, Tensor], Tensor] | None = None

    def __call__(
        self,
        model: QuantizedModel,
        sample: FeedBatch,
        student: ForwardPass,
        teacher: ForwardPass | None,
    ) -> Tensor:
        terms = []
        if self.label_weight and sample.labels is not None:
            if self.user_loss is not None:
                loss = self.user_loss(structured(model, student.outputs), sample.labels)
            else:
                loss = self.task.label_loss(student.outputs, sample)
            terms.append(self.label_weight * loss)
        if teacher is not None:
            distance = self.task.distillation_loss(
                student.outputs, teacher.outputs, sample, TEMPERATURE
            )
            terms.append(self.teacher_weight * distance)
            if student.features and len(student.features) == len(teacher.features):
                pairs = zip(student.features, teacher.features, strict=True)
                errors = [relative_error(*_unpadded(pair, sample)) for pair in pairs]
                terms.append(_FEATURE_WEIGHT * torch.stack(errors).mean())
        return torch.stack(terms).sum()


def _unpadded(pair: tuple[Tensor, Tensor], sample: FeedBatch) -> tuple[Tensor, Tensor]:
    mask = sample.feed.get(PADDING_MASK)
    if mask is None or mask.shape != pair[0].shape[:-1]:
        return pair
    return pair[0][mask != 0], pair[1][mask != 0]
