import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.scoring import score
from quantize_tool.tasks.task import Task

X = torch.tensor([[9.0, 0, 0], [0, 9, 0], [0, 0, 9], [-9, 0, 1]])


@pytest.mark.parametrize(
    ("last", "labels", "measure", "points"),
    [
        (nn.Identity(), torch.tensor([0, 1, 2, 0]), "accuracy", 75),
        (nn.Softmax(1), torch.tensor([[0], [1], [-100], [0]]), "accuracy", 200 / 3),
        (nn.Identity(), (X > 0).float(), "accuracy", 100),
        (nn.Sigmoid(), (X <= 0).float(), "accuracy", 0),
        (nn.Identity(), X, "R²", 100),
        (nn.Identity(), None, "agreement", 100),
    ],
)
def test_the_labels_and_the_last_step_decide_the_measure(last, labels, measure, points):
    model = qt.convert(nn.Sequential(nn.Linear(3, 3), last), (X,))
    outputs = {"output": last(X)}
    task = Task.of(model, outputs, labels)
    found = score(task, [FeedBatch({"input": X}, labels)], lambda _: outputs, lambda _: outputs)
    assert (found.measure, found.quantized) == (measure, pytest.approx(points))


def test_probabilities_are_not_taken_for_logits():
    model = qt.convert(nn.Sequential(nn.Linear(3, 3), nn.Softmax(1)), (X,))
    labels, outputs = torch.tensor([0, 1, 2, 1]), {"output": X.softmax(1)}
    task = Task.of(model, outputs, labels)
    expected = nn.functional.cross_entropy(X, labels)
    torch.testing.assert_close(task.label_loss(task.main(outputs), labels), expected)
