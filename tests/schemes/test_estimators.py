import pytest
import torch

from quantize_tool.schemes import estimators

X = torch.tensor([-2.0, -1.0, -0.25, -0.0, 0.0, 0.5, 1.0, 3.0])
G = torch.tensor([5.0, -4.0, 3.0, 2.0, -7.0, 6.0, 8.0, 9.0])
SLOPES = {
    "identity": torch.ones(8),
    "clipped": torch.tensor([0.0, 1, 1, 1, 1, 1, 1, 0]),
    "bireal": torch.tensor([0.0, 0, 1.5, 2, 2, 1, 0, 0]),
}


def forward_and_back(function, x=X, gradient=G):
    x, kept = x.clone().requires_grad_(), gradient.clone()
    y = function(x)
    y.backward(kept)
    assert torch.equal(kept, gradient)
    return y.detach().tolist(), x.grad


@pytest.mark.parametrize("estimator", SLOPES)
def test_sign_and_step(estimator):
    signs, gradient = forward_and_back(lambda x: estimators.sign(x, estimator))
    assert signs == [-1, -1, -1, 1, 1, 1, 1, 1]
    assert torch.equal(gradient, G * SLOPES[estimator])
    steps, gradient = forward_and_back(lambda x: estimators.step(x, estimator))
    assert steps == [0, 0, 0, 0, 0, 1, 1, 1]
    assert torch.equal(gradient, G * SLOPES[estimator])


def test_round():
    values, gradient = forward_and_back(estimators.round_through)
    assert values == [-2, -1, 0, 0, 0, 0, 1, 3]
    assert torch.equal(gradient, G)


@pytest.mark.parametrize("k", [2, 0.4])
def test_top_k_is_per_sample_and_exact_on_ties(k):
    x = torch.tensor([[1.0, 3, -2, 4, 2], [7, -7, 7, 7, 1]])
    values, gradient = forward_and_back(
        lambda x: estimators.top_k(x, k), x, torch.full((2, 5), 3.0)
    )
    assert values == [[0, 3, 0, 4, 0], [7, -7, 0, 0, 0]]
    assert gradient.tolist() == [[0, 3, 0, 3, 0], [3, 3, 0, 0, 0]]
