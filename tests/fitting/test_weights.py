import pytest
import torch

from quantize_tool.fitting import statistics
from quantize_tool.fitting.statistics import LayerStatistics, Patches
from quantize_tool.fitting.weights import FitOptions, fit_alone, fit_weights
from quantize_tool.schemes.presets import weight_quantizer

SCHEMES = ["ttq", "ttq:threshold=0.2", "twn", "bitnet", "binary", "ternary2", "int4"]


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def correlated(length=150):
    return torch.randn(4000, 20) @ torch.randn(20, length) + torch.randn(4000, length)


def fitted(scheme, weight, x, **options):
    quantizer, found = weight_quantizer(scheme, len(weight)), LayerStatistics(weight, 1, False)
    for part in x.split(1000):
        found.add(Patches(part[None], torch.ones(len(part)), len(part)))
    latent = fit_weights(quantizer, weight, *found.target_and_gram(), FitOptions(**options))
    return quantizer, latent


def output_error(quantizer, latent, weight, x):
    return float((x @ (quantizer(latent) - weight).T).square().mean())


@pytest.mark.parametrize("longest", [6144, 80])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_fit_beats_plain_rounding_also_on_rows_in_blocks(scheme, longest, monkeypatch):
    monkeypatch.setattr(statistics, "LONGEST_BLOCK", longest)
    x, weight = correlated(151), torch.randn(8, 151)
    plain = weight_quantizer(scheme, 8)
    plain.fit(weight)
    found = output_error(*fitted(scheme, weight, x), weight, x)
    assert found < 0.6 * output_error(plain, weight, weight, x)


@pytest.mark.parametrize("scheme", ["ttq", "binary", "int4"])
def test_latent_weights_start_inside_their_codes_intervals(scheme):
    quantizer, latent = fitted(scheme, torch.randn(8, 150), correlated())
    gaps = latent / quantizer.log_scale.exp() - quantizer.codes(latent)
    assert 0.2 < gaps.abs().max() / quantizer.codec.levels.step < 0.5


def test_ttq_gives_each_sign_its_own_scale():
    x, weight = torch.randn(4000, 150), torch.randn(8, 150)
    weight = torch.where(weight < 0, 2 * weight, weight)
    quantizer, latent = fitted("ttq", weight, x)
    positive, negative = quantizer.scales()
    assert (negative / positive).min() > 1.3
    whole = fitted("ttq", weight, x, whole_ratio=True)[0]
    ratio = float((whole.log_negative - whole.log_positive).exp())
    assert ratio > 1.3 and any(ratio * n == pytest.approx(round(ratio * n)) for n in range(1, 8))
    symmetric = output_error(*fitted("twn", weight, x), weight, x)
    assert output_error(quantizer, latent, weight, x) < 0.95 * symmetric


@pytest.mark.parametrize("scheme", ["ttq", "int4", "int8", "ttq:zeros=0.6"])
def test_pruned_weights_stay_zero(scheme):
    weight = torch.randn(8, 150) * (torch.rand(8, 150) < 0.5)
    quantizer, latent = fitted(scheme, weight, correlated())
    assert not quantizer(latent)[weight == 0].any() and quantizer(latent).any()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("x", [torch.zeros(9, 5), torch.ones(9, 5), torch.full((9, 5), 1e30)])
def test_inputs_that_tell_nothing_leave_weights_near_float(scheme, x):
    weight = torch.randn(4, 5) * torch.tensor([[0.0], [1], [1], [1]])
    quantizer, latent = fitted(scheme, weight, x)
    assert (quantizer(latent) - weight).norm() < 0.9 * weight.norm()


def test_a_table_with_outliers_gets_a_better_step_than_the_formulas():
    weight, quantizer = torch.randn(50, 64) ** 3, weight_quantizer("twn", 50)
    quantizer.fit(weight)
    plain = (quantizer(weight) - weight).norm()
    assert (quantizer(fit_alone(quantizer, weight)) - weight).norm() < 0.9 * plain
