import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.capture.capture import capture
from quantize_tool.graph.model import copy_state, float_view
from tests.conversion_checks import Net, check_conversion, notes

X = torch.tensor([[-1.7, -0.6, 0.0, 0.2, 0.9, 2.4]] * 2)
CLIPPED = (X.abs() <= 1).float()


def captured_with(step):
    """`step(shift + x)` as a graph, so that the shift's gradient is that of the step."""
    model = Net(lambda m, x: step(m.shift + x), shift=nn.Parameter(torch.zeros(6)))
    captured, state = capture(model, (X,))
    return float_view(captured, copy_state(state)).train()


def slope(model):
    model(X).mean(0).sum().backward()
    return model.shift.grad


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() <= 1)


class Halved(Clipped):
    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = (x > 0).float()
        return x * ctx.mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (torch.sign, CLIPPED),
        (lambda x: x.sign_(), CLIPPED),
        (torch.round, torch.ones_like(X)),
        (lambda x: (x > 0.5).float(), ((X - 0.5).abs() <= 1).float()),
        (lambda x: (x < 0).int().to(x.dtype), -CLIPPED),
        (lambda x: (x >= 0) * 2.0 - 1, 2 * CLIPPED),
        (lambda x: torch.where(x > 0, 1.0, -1.0), CLIPPED),
        (lambda x: x.sign() + x.round(), CLIPPED + 1),
        (Clipped.apply, CLIPPED),
        (lambda x: x + Clipped.apply(2 * x), 1 + 2.0 * (X.abs() <= 0.5)),
        # The mask has a gradient of its own, and only the rounding behind it is at fault.
        (lambda x: (x * (x.abs() >= 0.5).float()).round(), (X.abs() >= 0.5).float()),
    ],
)
def test_a_dead_gradient_gets_an_estimator(step, expected):
    model = captured_with(step)
    assert torch.equal(model(X), step(X.clone()))
    assert torch.equal(slope(model), expected[0])
    assert "Repaired a dead gradient" in notes(model)
    assert "now differ" not in notes(model)
    assert not model.quantization.capture.unreached


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + x.sign().detach() - x.detach(),
        lambda x: x + (x.sign() - x).data,
        lambda x: x * (x.abs() >= 0.5),
        lambda x: x * (x.abs() >= 0.5).float(),
        lambda x: x.sign() * (x.abs() - 0.5).relu(),
        Rectifier.apply,
    ],
)
def test_a_form_that_passes_a_gradient_stays(step):
    model, x = captured_with(step), X.clone().requires_grad_()
    step(x).sum().backward()
    assert torch.equal(slope(model), x.grad[0])
    assert not notes(model)


def test_a_backward_that_is_lost_is_named():
    assert "drops the backward of Halved, and the gradients of shift" in notes(
        captured_with(Halved.apply)
    )


def test_parameters_that_stay_cut_off_are_listed():
    model = Net(
        lambda m, x: m.b(m.norm(m.a(x).detach())),
        a=nn.Linear(4, 4, bias=False),
        norm=nn.BatchNorm1d(4),
        b=nn.Linear(4, 4),
    )
    nn.init.zeros_(model.b.weight)
    assert qt.convert(model, (torch.randn(2, 4),)).quantization.capture.unreached == ("a.weight",)


class ScaledSign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.sign() * weight.abs().mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_repaired_model_exports(path):
    def forward(m, x):
        x = (m.b(m.a(x).sign()) > m.threshold).float()
        return Clipped.apply(x @ ScaledSign.apply(m.weight) + 0.01) + x[:, :5]

    model = Net(
        forward,
        a=nn.Linear(9, 8),
        b=nn.Linear(8, 7),
        threshold=nn.Parameter(torch.zeros(7)),
        weight=nn.Parameter(torch.randn(7, 5) / 3),
    )
    converted = check_conversion(model, (torch.randn(64, 9),), path, smooth=False)
    assert notes(converted).count("Repaired") == 4
    assert f"sign at test_repair.py:{forward.__code__.co_firstlineno + 1} " in notes(converted)
    assert converted.threshold.grad.abs().sum() > 0
