import pytest
import torch

import quantize_tool as qt
from quantize_tool.graph.feeding import Feeder
from quantize_tool.tasks.classes import Classes
from quantize_tool.training import defaults
from quantize_tool.training.optimizer import typical_magnitude
from quantize_tool.training.settings import Settings
from tests.trained_models import trained


@pytest.mark.parametrize(
    ("affordable", "epochs", "share"),
    [(5000, None, 0.01), (5000, 2, 0.01), (300, None, 0.0025), (30, 600, 0.005), (30, 9000, 0.01)],
)
def test_a_large_network_on_few_rows_gets_a_rate_in_step_with_its_run(
    monkeypatch, affordable, epochs, share
):
    x = torch.randn(10, 1, 28, 28)
    model = qt.convert(trained(), (x,))
    monkeypatch.setattr(
        defaults, "work_per_row", lambda _: defaults._FEW_ROW_BUDGET / affordable / 10
    )
    monkeypatch.setattr(defaults, "_WORK_PER_WEIGHT", 0)
    schedule = defaults.choose_schedule(
        model,
        Feeder(model, [x], 10),
        Classes(output="output", classes=10),
        Settings(epochs),
        True,
        True,
    )
    assert schedule.learning_rate == pytest.approx(share * typical_magnitude(model))


def test_a_large_network_on_few_rows_is_tuned_only_where_labels_can_teach_it(monkeypatch):
    x, task = torch.randn(10, 1, 28, 28), Classes(output="output", classes=10)
    model = qt.convert(trained(), (x,))
    monkeypatch.setattr(defaults, "_FEW_ROW_BUDGET", 1)
    steps = [
        defaults.choose_schedule(
            model, Feeder(model, [rows], 10), task, Settings(), True, True
        ).steps
        for rows in (x, (x, torch.arange(10)))
    ]
    assert steps == [0, 2]


@pytest.mark.parametrize(("scheme", "share"), [("tnn", 0.02), ("xnor", 0.08)])
def test_on_many_rows_only_binary_inputs_raise_the_rate(monkeypatch, scheme, share):
    x, task = torch.randn(10, 1, 28, 28), Classes(output="output", classes=10)
    model = qt.convert(trained(), (x,), scheme)
    monkeypatch.setattr(defaults, "FEW_ROWS", 10)
    feeder = Feeder(model, [x], 10)
    schedule = defaults.choose_schedule(model, feeder, task, Settings(2000), True, True)
    assert schedule.weight_rate == pytest.approx(share)
