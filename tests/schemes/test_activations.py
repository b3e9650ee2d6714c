import pytest
import torch

from quantize_tool.schemes.activations import InputLayout, apply_frozen
from quantize_tool.schemes.presets import input_quantizer

X = torch.randn(6, 3, 5, 5, generator=torch.Generator().manual_seed(0))


def fitted(spec, x=X, rectify=False, layout=InputLayout(3, 1)):  # noqa: B008
    quantizer = input_quantizer(spec, layout)
    quantizer.fit(layout.sample(x), rectify)
    return quantizer


@pytest.mark.parametrize(
    ("spec", "rectify", "levels"),
    [
        ("binary", False, [-1, 1]),
        ("binary", True, [0, 2]),
        ("step", False, [0, 2]),
        ("ternary", False, [-1, 0, 1]),
        ("ternary", True, [0, 1, 2]),
    ],
)
def test_the_set_of_values(spec, rectify, levels):
    quantizer = fitted(spec, rectify=rectify)
    assert (quantizer(X) / quantizer.log_scale.exp()).unique().tolist() == levels


def test_a_threshold_after_relu_splits_the_values():
    assert 0.1 < (fitted("binary", X.relu())(X.relu()) > 0).float().mean() < 0.5


def test_sign_of_zero_is_positive_and_step_of_zero_is_not():
    zeros = torch.tensor([[0.0, -0.0]])
    assert input_quantizer("binary", InputLayout(2, -1))(zeros).tolist() == [[1, 1]]
    assert input_quantizer("step", InputLayout(2, -1))(zeros).tolist() == [[0, 0]]


@pytest.mark.parametrize("kind", ["binary", "ternary", "step"])
@pytest.mark.parametrize(
    ("estimator", "surrogate"),
    [
        ("identity", lambda u: u),
        ("clipped", lambda u: u.clamp(-1, 1)),
        ("bireal", lambda u: 2 * u.clamp(-1, 1) - u.clamp(-1, 1) * u.clamp(-1, 1).abs()),
    ],
)
def test_gradients_equal_those_of_the_detach_form(kind, estimator, surrogate):
    quantizer, x = fitted(f"{kind}:estimator={estimator}", rectify=True), X.clone().requires_grad_()
    scale = quantizer.log_scale.exp()
    u = x / scale - quantizer.centre[:, None, None]
    hard = u.round().clamp(-1, 1) if kind == "ternary" else u.sign()
    expected = scale * (surrogate(u) + (hard - surrogate(u)).detach() + 1)
    found, g = quantizer(x), torch.randn_like(X)
    torch.testing.assert_close(found, expected)
    inputs = [x, quantizer.centre, quantizer.log_scale]
    gradients = [torch.autograd.grad(y, inputs, g) for y in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", [InputLayout(3, 1), InputLayout(5, -1)])
def test_int8_is_close_and_independent_of_the_batch(layout):
    quantizer = fitted("int8", layout=layout)
    assert 0 < (quantizer(X) - X).abs().max() < X.abs().max() / 127
    assert torch.equal(quantizer(torch.cat([X[:1], 100 * X]))[:1], quantizer(X[:1]))
    assert torch.equal(quantizer(torch.zeros_like(X)), torch.zeros_like(X))


def test_int8_passes_gradient_only_within_its_range():
    x = torch.tensor([0.5, 100.0, -100.0]).reshape(1, 3, 1, 1).requires_grad_()
    fitted("int8")(x).backward(torch.full_like(x, 7))
    assert x.grad.flatten().tolist() == [7, 0, 0]


@pytest.mark.parametrize("spec", ["binary", "step", "ternary", "int8"])
def test_frozen_constants_give_the_same_values(spec):
    quantizer = fitted(spec)
    assert torch.equal(apply_frozen(quantizer.freeze(), quantizer.layout, X), quantizer(X))
