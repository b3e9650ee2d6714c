import pytest
import torch

from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks import fisher
from tests.task_samples import task_for


@pytest.mark.parametrize("name", ["classes", "multilabel", "embedding", "regression"])
def test_the_noise_has_the_curvature_of_the_distance_as_its_covariance(name):
    torch.manual_seed(0)
    expected = 2 * torch.randn(3, 4)
    task, batch = task_for(expected, chosen=name), FeedBatch({"input": torch.zeros(3, 3)}, None)

    def distance(values):
        return task.distillation_loss({"output": values}, {"output": expected}, batch, 2.0)

    hessian = torch.autograd.functional.hessian(distance, expected).view(12, 12)
    values = expected.clone().requires_grad_()
    with fisher.sampling():
        zero = distance(values)
    draws = [torch.autograd.grad(zero, values, retain_graph=True)[0] for _ in range(2000)]
    noise = torch.stack(draws).flatten(1)
    assert (noise.T @ noise / len(noise) - hessian).norm() < 0.15 * hessian.norm()
    assert distance(expected + torch.randn(3, 4)) > 0
