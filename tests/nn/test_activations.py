import pytest
import torch

import quantize_tool as qt

X = [-1.5, -1.0, -0.25, -0.0, 0.0, 0.5, 2.5]
UPSTREAM = torch.tensor([3.0, -2.0, 4.0, 5.0, -6.0, 7.0, 8.0])
SLOPES = {
    "identity": [1, 1, 1, 1, 1, 1, 1],
    "clipped": [0, 1, 1, 1, 1, 1, 0],
    "bireal": [0, 0, 1.5, 2, 2, 1, 0],
}


def value_and_slope(layer):
    x = torch.tensor(X, requires_grad=True)
    value = layer(x)
    value.backward(UPSTREAM)
    return value.tolist(), (x.grad / UPSTREAM).tolist()


@pytest.mark.parametrize("estimator", SLOPES)
def test_sign_and_step(estimator):
    slope = SLOPES[estimator]
    assert value_and_slope(qt.nn.Sign(estimator)) == ([-1, -1, -1, 1, 1, 1, 1], slope)
    assert value_and_slope(qt.nn.Step(estimator)) == ([0, 0, 0, 0, 0, 1, 1], slope)


def test_round_takes_ties_to_even():
    assert value_and_slope(qt.nn.Round()) == ([-2, -1, 0, 0, 0, 0, 2], SLOPES["identity"])


def test_top_k_works_on_each_sample():
    x = torch.tensor([[1.0, 3, -2, 4, 2], [-90, 50, 50, 50, 0]], requires_grad=True)
    kept = qt.nn.TopK(2)(x)
    kept.backward(torch.full_like(x, 7))
    assert kept.tolist() == [[0, 3, 0, 4, 0], [-90, 50, 0, 0, 0]]
    assert x.grad.tolist() == [[0, 7, 0, 7, 0], [7, 7, 0, 0, 0]]
    assert torch.equal(qt.nn.TopK(0.4)(x), kept)
    assert qt.nn.TopK(2)(x[0]).tolist() == [0, 3, 0, 4, 0]


def test_bad_options_are_refused():
    with pytest.raises(qt.InputError, match="Choose from identity, clipped, bireal"):
        qt.nn.Sign("tanh")
    with pytest.raises(qt.InputError, match="whole count"):
        qt.nn.TopK(1.5)
