import pytest
import torch

from quantize_tool import InputError
from quantize_tool.schemes.ttq import TTQ, TwoScales

WEIGHT = torch.randn(5, 40, generator=torch.Generator().manual_seed(0))


def test_both_scales_and_the_gain_by_finite_differences():
    weight = WEIGHT.double()
    codes = weight.sign() * (weight.abs() > 0.5)
    learned = [torch.tensor(1.3), torch.tensor(0.6), torch.rand(5, 1) + 0.5]
    learned = [value.double().requires_grad_() for value in learned]
    assert torch.autograd.gradcheck(lambda *s: TwoScales.apply(weight, codes, *s), learned)


def test_the_papers_rule_with_the_corrected_sign():
    quantizer, weight = TTQ(5, threshold=0.3), WEIGHT.clone().requires_grad_()
    quantizer.fit(WEIGHT)
    above, below = 0.3 * WEIGHT.abs().max() < WEIGHT, -0.3 * WEIGHT.abs().max() > WEIGHT
    positive, negative = WEIGHT[above].mean(), -WEIGHT[below].mean()
    quantized, g = quantizer(weight), torch.randn_like(WEIGHT)
    torch.testing.assert_close(quantized, positive * above - negative * below)
    quantized.backward(g)
    torch.testing.assert_close(
        weight.grad, torch.where(above, positive, torch.where(below, negative, 1)) * g
    )
    torch.testing.assert_close(quantizer.log_positive.grad / positive, g[above].sum())
    torch.testing.assert_close(quantizer.log_negative.grad / negative, -g[below].sum())


def test_a_fixed_share_of_zeros():
    quantizer = TTQ(5, zeros=0.4)
    quantizer.fit(WEIGHT)
    assert int((quantizer(WEIGHT) == 0).sum()) == 80


def test_scales_stay_positive_under_a_huge_step():
    quantizer = TTQ(5)
    quantizer.fit(WEIGHT)
    quantizer(WEIGHT).abs().mean().backward()
    torch.optim.SGD(quantizer.parameters(), lr=50).step()
    assert all((scale > 0).all() for scale in quantizer.scales())


@pytest.mark.parametrize(
    "options", [{"threshold": 1}, {"zeros": -0.1}, {"threshold": 0.1, "zeros": 0.1}]
)
def test_bad_options(options):
    with pytest.raises(InputError, match="TTQ"):
        TTQ(5, **options)
