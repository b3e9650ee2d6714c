import pytest
import torch

from quantize_tool.schemes.presets import weight_quantizer

SCHEMES = ["ttq", "ttq:threshold=0.05", "ttq:zeros=0.5", "twn", "bitnet", "binary", "int8"]
WEIGHT = torch.randn(4, 30, generator=torch.Generator().manual_seed(0))


def fitted(scheme, weight=WEIGHT):
    quantizer = weight_quantizer(scheme, len(weight))
    quantizer.fit(weight)
    return quantizer


def test_twn_formula():
    for row, found in zip(WEIGHT, fitted("twn")(WEIGHT), strict=True):
        kept = row.abs() > 0.7 * row.abs().mean()
        torch.testing.assert_close(found, row.sign() * kept * row[kept].abs().mean())


def test_bitnet_formula():
    scale = WEIGHT.abs().mean()
    torch.testing.assert_close(
        fitted("bitnet")(WEIGHT), scale * (WEIGHT / scale).round().clamp(-1, 1)
    )


def test_binary_formula_with_both_zeros_positive():
    weight = torch.tensor([[0.0, -0.0, -3.0, 1.0]])
    torch.testing.assert_close(fitted("binary", weight)(weight), torch.tensor([[1.0, 1, -1, 1]]))


@pytest.mark.parametrize("scheme", ["twn", "bitnet", "binary"])
def test_identity_gradient_and_the_scale_by_its_formula(scheme):
    quantizer, weight = fitted(scheme), WEIGHT.clone().requires_grad_()
    gradient, quantized = torch.randn_like(weight), quantizer(weight)
    quantized.backward(gradient)
    assert torch.equal(weight.grad, gradient)
    # d(e^s * codes)/ds is the quantized weight itself.
    expected = (gradient * quantized).sum_to_size(quantizer.log_scale.shape)
    torch.testing.assert_close(quantizer.log_scale.grad, expected)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "weight",
    [
        torch.zeros(3, 6),
        WEIGHT.abs(),
        -WEIGHT.abs(),
        WEIGHT * torch.tensor([[0.0], [1], [0], [1]]),
        WEIGHT.relu(),
    ],
    ids=["all zero", "no negative", "no positive", "zero channels", "exact zeros"],
)
def test_degenerate_weights_stay_finite_and_freeze_to_the_same_values(scheme, weight):
    quantizer, latent = fitted(scheme, weight), weight.clone().requires_grad_()
    quantized = quantizer(latent)
    quantized.sum().backward()
    gradients = [p.grad for p in (latent, *quantizer.parameters()) if p.grad is not None]
    assert all(tensor.isfinite().all() for tensor in (quantized, *gradients))
    codes, positive, negative = quantizer.freeze(weight)
    assert (positive > 0).all() and (negative > 0).all()
    scale = torch.where(codes > 0, positive[:, None], negative[:, None])
    torch.testing.assert_close(codes * scale, quantized.detach())
