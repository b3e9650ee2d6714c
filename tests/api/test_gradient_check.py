import copy

import pytest
import torch
from torch import nn

import quantize_tool as qt

X = torch.linspace(-2, 2, 21).reshape(3, 7)


def sign_with(rule):
    class Sign(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sign()

        @staticmethod
        def backward(ctx, gradient):
            return rule(gradient, ctx.saved_tensors[0].abs() <= 1)

    return Sign


def hadamard_with(rule):
    class Hadamard(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient * weight, rule(gradient, x, weight).sum(0)

    return Hadamard


def ttq_with(sign):
    class TTQ(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, positive, negative, threshold):
            ctx.regions = weight > threshold, weight < -threshold
            return positive * ctx.regions[0] - negative * ctx.regions[1]

        @staticmethod
        def backward(ctx, gradient):
            above, below = ctx.regions
            return gradient, (gradient * above).sum(), sign * (gradient * below).sum(), None

    return TTQ


@pytest.mark.parametrize("surrogate", [None, "clipped", nn.functional.hardtanh])
@pytest.mark.parametrize("rule", [lambda g, _: g.clamp_(-1, 1), lambda _, mask: mask.float()])
def test_a_clamped_gradient_and_a_bare_mask_are_caught(rule, surrogate):
    report = qt.check_gradients(sign_with(rule), X, surrogate=surrogate)
    assert not report
    assert "x: WRONG. It is not proportional" in str(report)


def test_an_estimator_is_compared_with_the_surrogate_named():
    clipped = sign_with(lambda g, mask: g * mask)
    assert qt.check_gradients(clipped, X, surrogate="clipped")
    assert "but the reference is" in qt.check_gradients(clipped, X, surrogate="bireal").wrong["x"]
    without = qt.check_gradients(clipped, X)
    assert not without and not without.wrong and "surrogate" in without.unchecked["x"]


def test_the_hadamard_weight():
    weight = torch.linspace(0.5, 2, 7)
    assert qt.check_gradients(hadamard_with(lambda g, x, w: g * x), X, weight)
    report = qt.check_gradients(hadamard_with(lambda g, x, w: g * w), X, weight)
    assert (list(report.wrong), report.correct) == (["weight"], ("x",))


def test_the_plus_sign_in_ttq():
    scales = torch.tensor(0.7, requires_grad=True), torch.tensor(1.2, requires_grad=True)
    assert qt.check_gradients(ttq_with(-1), X, *scales, 0.4).correct == ("positive", "negative")
    report = qt.check_gradients(ttq_with(+1), X, *(scale.detach() for scale in scales), 0.4)
    assert report.wrong == {"negative": "It has the opposite sign of the reference."}
    assert (report.correct, list(report.unchecked)) == (("positive",), ["weight"])


def test_a_dead_gradient_is_wrong():
    assert "zero everywhere" in qt.check_gradients(torch.sign, X).wrong["input 0"]


def test_a_module_is_checked_and_left_as_it_was():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(7), nn.Linear(7, 9), nn.ReLU(inplace=True), nn.Dropout())
    before = copy.deepcopy(model.state_dict())
    assert qt.check_gradients(model, torch.randn(6, 7)).correct == (
        "input",
        *dict(model.named_parameters()),
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_modules_surrogate_gets_its_parameters():
    layer = qt.nn.Hadamard(7)
    assert qt.check_gradients(layer, X, surrogate=lambda x, weight, bias: x * weight + bias)
    with pytest.raises(qt.InputError, match="then a module's parameters"):
        qt.check_gradients(layer, X, surrogate=lambda x: x)


class OldStyle(torch.autograd.Function):
    def forward(self, x):
        return x.sign()

    def backward(self, gradient):
        return gradient


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", [lambda: OldStyle, OldStyle, lambda: lambda x: OldStyle()(x)])
def test_an_old_style_function_is_explained(form):
    with pytest.raises(qt.InputError, match=r"@staticmethod.*\.apply\(x\)"):
        qt.check_gradients(form(), X)
