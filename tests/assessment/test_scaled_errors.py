import math
from dataclasses import dataclass

import pytest
import torch

from quantize_tool.assessment.scaled_errors import ScaledErrors
from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.classes import Classes
from quantize_tool.tasks.regression import Regression


def scores(task, student, teacher):
    scaled = ScaledErrors(task, (1 / 4, 1, 4))
    scaled.add(FeedBatch({"x": teacher}, None), {"y": student}, {"y": teacher})
    return scaled.scores()


def test_the_factor_is_on_the_squared_error():
    teacher = torch.randn(64, 5)
    found = scores(Regression(output="y"), teacher + 0.1 * torch.randn(64, 5), teacher)
    for factor, score in found.items():
        assert score.distillation_loss == pytest.approx(factor * found[1].distillation_loss, 1e-3)


def test_chances_are_scaled_as_their_logits_would_be():
    teacher = 3 * torch.randn(256)
    student = teacher + torch.randn(256)
    given = {"output": "y", "classes": 2, "class_axis": None}
    of_logits = scores(Classes(**given), student, teacher)
    task = Classes(**given, gives_probabilities=True)
    of_chances = scores(task, student.sigmoid(), teacher.sigmoid())
    assert [x.drop for x in of_chances.values()] == [x.drop for x in of_logits.values()]


def test_a_class_that_is_masked_out_stays_so():
    teacher = torch.randn(64, 3).index_fill(1, torch.tensor(2), -math.inf)
    found = scores(Classes(output="y", classes=3), teacher + 1, teacher)
    assert [score.drop for score in found.values()] == [0, 0, 0]


def test_a_factor_whose_outputs_are_refused_is_left_out():
    @dataclass(frozen=True, kw_only=True)
    class Bounded(Regression):
        def values(self, outputs, batch):
            if outputs["y"].max() > 2.1:
                raise InputError("too large")
            return outputs["y"]

    teacher = torch.rand(64, 2)
    assert list(scores(Bounded(output="y"), teacher + 1, teacher)) == [1 / 4, 1]
