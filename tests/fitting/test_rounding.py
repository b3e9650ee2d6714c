import pytest
import torch

from quantize_tool.fitting.rounding import fit_layer
from quantize_tool.schemes.presets import weight_quantizer


@pytest.mark.parametrize("scheme", ["ttq", "ttq:threshold=0.2", "twn", "bitnet", "binary"])
def test_compensation_halves_the_output_error_on_correlated_inputs(scheme):
    torch.manual_seed(0)
    x, weight = (
        torch.randn(4000, 20) @ torch.randn(20, 150) + torch.randn(4000, 150),
        torch.randn(8, 150),
    )
    quantizer, gram = weight_quantizer(scheme, 8), (x.T @ x / len(x))[None]
    quantizer.fit(weight)
    with torch.no_grad():
        plain = (x @ (quantizer(weight) - weight).T).square().mean()
        latent = fit_layer(quantizer, weight, gram, gram, len(x))
        assert (x @ (quantizer(latent) - weight).T).square().mean() < plain / 2


def test_inputs_that_are_always_zero_leave_finite_weights():
    quantizer, gram = weight_quantizer("ttq", 4), torch.zeros(2, 5, 5)
    with torch.no_grad():
        assert quantizer(fit_layer(quantizer, torch.randn(4, 5), gram, gram, 100)).isfinite().all()
