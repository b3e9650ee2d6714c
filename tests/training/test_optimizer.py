import copy

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.training.optimizer import parameter_units


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
    )


def tuned(model, x, **options):
    quantized = qt.convert(model, (x[:8],))
    return quantized, qt.finetune(quantized, list(x.split(64)), model, **options)


def test_the_scale_of_a_layer_does_not_matter():
    plain, x = mlp(), torch.randn(256, 16)
    scaled = copy.deepcopy(plain)
    with torch.no_grad():
        scaled[2].weight *= 1024
        scaled[2].bias *= 1024
        scaled[4].weight /= 1024
    losses = [tuned(model, x, epochs=4)[1].losses for model in (plain, scaled)]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


def test_a_harmful_rate_leaves_the_calibrated_model():
    _, history = tuned(mlp(), torch.randn(512, 16), epochs=2, lr=1.0)
    assert history.kept_step == 0 and len(history.checks) == 3


def test_latent_weights_stay_bounded_and_pruned_ones_zero():
    model, x = mlp(), torch.randn(512, 16)
    with torch.no_grad():
        model[2].weight[:, ::2] = model[4].weight[:, ::3] = 0
    quantized = qt.convert(model, (x[:8],))
    qt.finetune(quantized, [x], model, epochs=0)
    before = quantized.state_dict()["2.weight"].clone()
    batches = [(rows, (rows[:, 0] > 0).long()) for rows in x.split(32)]
    assert qt.finetune(quantized, batches, epochs=10, lr=0.05).kept_step
    after = quantized.state_dict()["2.weight"]
    assert not after[:, ::2].any() and not quantized.state_dict()["4.weight"][:, ::3].any()
    assert not torch.equal(before, after) and after.abs().max() < 1.6 * before.abs().max()


@pytest.mark.parametrize("scheme", ["twn", "binary"])
def test_a_weight_moves_in_units_of_the_distance_between_its_levels(scheme):
    x = torch.randn(8, 16)
    quantized = qt.convert(mlp(), (x,), scheme)
    unit = parameter_units(quantized, {"input": x})["unit/2.weight"]
    scale = torch.add(*quantized.quantization.weight_quantizer("2").scales()) / 2
    distance = 2 * scale if scheme == "binary" else scale
    torch.testing.assert_close(unit, distance.expand_as(unit) / 1.25)
