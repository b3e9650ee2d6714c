import copy
import time

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.fitting import synthesis
from quantize_tool.training import defaults
from sample_models.mlp import MLP
from tests.trained_models import accuracy, loader, same_state, split, trained


def converted(model, scheme="ttq", **options):
    return qt.convert(model, (split("train")[0][:8],), scheme, **options)


@pytest.mark.parametrize(
    ("scheme", "allowed"),
    [("ttq", 2), ("twn", 2), ("bitnet", 3), ("tnn", 7), ("binary", 4), ("xnor", 12)],
)
@pytest.mark.slow
def test_each_preset_comes_back_near_float(scheme, allowed):
    model = trained()
    before, quantized = copy.deepcopy(model.state_dict()), converted(model, scheme)
    rounded = accuracy(quantized)
    qt.finetune(quantized, loader(5000), teacher=model, epochs=1 + (allowed > 4))
    assert accuracy(quantized) > max(rounded, accuracy(model) - allowed)
    assert same_state(model.state_dict(), before)


def test_zero_epochs_calibrates_without_a_step():
    model = trained()
    quantized = converted(model, "binary")
    rounded = accuracy(quantized)
    assert qt.finetune(quantized, loader(512, labels=False), model, epochs=0).losses == []
    assert accuracy(quantized) > rounded + 5


@pytest.mark.slow
def test_a_seed_repeats_a_run_and_leaves_the_global_generator_alone():
    model, states = trained(), []
    for seed in (1, 1, 2):
        quantized = converted(model)
        torch.rand(seed + len(states))
        generator = torch.get_rng_state()
        qt.finetune(quantized, loader(400), model, 1, seed=seed, val_data=loader(50))
        assert torch.equal(generator, torch.get_rng_state())
        states.append(quantized.state_dict())
    assert same_state(states[0], states[1]) and not same_state(states[0], states[2])


@pytest.mark.parametrize("factory", [None, MLP])
@pytest.mark.slow
def test_no_data_beats_plain_rounding(monkeypatch, factory):
    monkeypatch.setattr(synthesis, "_BUDGET", 1)
    monkeypatch.setattr(defaults, "_FEW_ROW_STEPS", 60)
    model = trained(factory) if factory else trained()
    quantized = qt.convert(model, (torch.randn(4, 1, 28, 28),), "binary", quantize_all=True)
    x = split("test")[0]
    rounded = (quantized(x) - model(x)).square().mean()
    qt.finetune(quantized)
    assert (quantized(x) - model(x)).square().mean() < 0.7 * rounded


def test_the_best_epoch_is_kept_even_if_it_is_not_the_last():
    model = trained()
    x, y = split("train")
    wrong = [
        (rows, (labels + 1) % 10)
        for rows, labels in zip(x[:2000].split(50), y[:2000].split(50), strict=True)
    ]
    quantized = converted(model)
    history = qt.finetune(quantized, wrong, epochs=2, lr=0.02, val_data=[(x[4000:], y[4000:])])
    assert history.kept_step == 0 and history.checks[-1][1] < 30 < accuracy(quantized)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_a_good_state():
    model, calls = trained(), []

    def loss(outputs, labels):
        calls.extend([None] * torch.is_grad_enabled())
        return nn.functional.cross_entropy(outputs, labels) * (torch.nan if len(calls) == 5 else 1)

    quantized = converted(model)
    with pytest.raises(qt.QuantizeError, match="not finite at step 5"):
        qt.finetune(quantized, loader(), epochs=1, loss=loss)
    assert accuracy(quantized) > 70


@pytest.mark.parametrize(
    "options", [{"precision": "bf16"}, {"precision": "fp16"}, {"accumulate": 3}]
)
def test_autocast_and_accumulation_keep_weights_in_fp32(options):
    model = trained()
    quantized = converted(model, "tnn")
    batches = list(loader(300))
    history = qt.finetune(quantized, batches, model, epochs=1, **options)
    assert len(history.losses) == -(-5 // options.get("accumulate", 1))
    assert {parameter.dtype for parameter in quantized.parameters()} == {torch.float32}
    assert accuracy(quantized) > 50


def test_regression_with_a_metric_and_a_teacher_of_another_shape():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2)
    )
    other, x = nn.Linear(6, 2), torch.randn(640, 6)
    y = other(x).detach()
    quantized = qt.convert(model, (x,))
    history = qt.finetune(
        quantized, list(zip(x.split(32), y.split(32), strict=True)), other, 5, lr=0.01,
        val_data=[(x, y)], metric=lambda found, target: -(found - target).abs().mean(),
    )  # fmt: skip
    error = float((quantized(x) - y).abs().mean().detach())
    assert max(score for _, score in history.checks) == pytest.approx(-error)
    assert error < -history.checks[0][1] / 3


def test_a_time_limit_shortens_the_schedule(monkeypatch):
    model, ticks = trained(), iter(range(10**6))
    quantized = converted(model)
    # Each look at this clock takes a second, so calibration comes before it.
    qt.finetune(quantized, list(loader()), model, epochs=0)
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks))
    history = qt.finetune(quantized, list(loader()), model, epochs=50, time_limit=60)
    assert 10 < len(history.losses) < 60


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([]), "only once"),
        ([], "no rows"),
        (torch.zeros(4, 1, 28, 28), "not in batches"),
        ([torch.zeros(4, 3, 28, 28)], r"shape \[4, 3, 28, 28\]"),
        ([(torch.zeros(4, 1, 28, 28), torch.tensor([0, 1, 2, 10]))], "label 10"),
    ],
)
def test_bad_data_is_explained(data, message):
    with pytest.raises(qt.InputError, match=message):
        qt.finetune(converted(trained()), data, epochs=1)


def test_an_own_loss_may_read_labels_of_any_kind_is_kept_and_runs_under_autocast():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2)
    )
    x = torch.randn(640, 6)
    batches = list(zip(x.split(32), (3 * x[:, 0]).split(32), strict=True))

    def loss(outputs, labels):
        return nn.functional.gaussian_nll_loss(outputs[:, 0], labels, outputs[:, 1].exp())

    with torch.autocast("cpu"):
        history = qt.finetune(qt.convert(model, (x,)), batches, model, 3, loss=loss, lr=0.01)
    assert history.kept_step > 0 and history.checks[-1][1] > history.checks[0][1]
