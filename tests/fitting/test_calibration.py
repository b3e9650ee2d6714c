import copy
import time
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.fitting import calibration, lockstep, paused_walks
from quantize_tool.run import pace, run
from tests.trained_models import loader, same_state, split, trained


def calibrated(model, batches, scheme="twn", **options):
    quantized = qt.convert(model, batches[0], scheme, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The rows are too few")
        qt.finetune(quantized, batches, model, epochs=0)
    return quantized


@torch.no_grad()
def error(quantized, model, x):
    return float((quantized(x) - model(x)).square().mean() / model(x).var())


def correlated(*shape):
    mixing = torch.randn(3, shape[-1], generator=torch.Generator().manual_seed(1))
    return torch.randn(*shape[:-1], 3) @ mixing + 0.1 * torch.randn(shape)


class Block(nn.Module):
    """Its shortcut comes last in the graph, and is added in place."""

    def __init__(self):
        super().__init__()
        self.main, self.norm, self.shortcut = (
            nn.Linear(16, 16),
            nn.BatchNorm1d(16),
            nn.Linear(16, 16),
        )
        nn.init.uniform_(self.norm.weight, 0.5, 2)

    def forward(self, x):
        y = self.norm(self.main(x))
        y += self.shortcut(x)
        return y


def test_a_branch_makes_up_for_its_shortcuts_error(monkeypatch):
    torch.manual_seed(0)
    model, x = Block().eval(), torch.randn(2000, 16)
    options = {"quantize_all": True, "keep": ["main"]}
    found = error(calibrated(model, x.split(500), "binary", **options), model, x)
    monkeypatch.setattr(calibration, "find_residual", lambda *args: None)
    assert found < 0.05 * error(calibrated(model, x.split(500), "binary", **options), model, x)


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(24, 24)

    def forward(self, x):
        return self.layer(self.layer(x).tanh())


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(24, 16, batch_first=True, **options)

    def forward(self, x):
        return self.rnn(x)[0]


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(24, 16)

    def forward(self, x):
        return self.cell(x[:, 1], self.cell(x[:, 0]))[0]


@pytest.mark.parametrize(
    "factory",
    [
        Shared,
        Cell,
        lambda: Recurrent(nn.LSTM, num_layers=2, bidirectional=True),
        lambda: Recurrent(nn.GRU),
        lambda: nn.Conv1d(6, 12, 9, groups=6),
        lambda: nn.ConvTranspose1d(6, 4, 8, stride=2),
    ],
    ids=["shared", "cell", "lstm", "gru", "depthwise", "transposed"],
)
def test_every_kind_of_layer_is_fitted(factory):
    torch.manual_seed(0)
    model, x = factory().eval(), correlated(600, 6, 24)
    x = x.cumsum(2) / 3 + x[:, :1] if isinstance(model, nn.modules.conv._ConvNd) else x
    rounded = error(qt.convert(model, (x[:4],), "twn", quantize_all=True), model, x[500:])
    fitted = calibrated(model, x[:500].split(100), quantize_all=True)
    assert error(fitted, model, x[500:]) < 0.5 * rounded


@pytest.mark.slow
def test_batches_on_disk_give_the_same_model(monkeypatch):
    model, batches = trained(), split("train")[0][:200].split(50)
    in_memory = calibrated(model, batches, "tnn")
    monkeypatch.setattr(paused_walks, "MEMORY_BYTES", 0)
    assert same_state(calibrated(model, batches, "tnn").state_dict(), in_memory.state_dict())


def test_the_last_of_many_rows_counts():
    torch.manual_seed(0)
    model, batches = nn.Linear(8, 8), list(torch.randn(6000, 8).split(1000))
    changed = [*batches[:-1], batches[-1] + 5]
    first, second = (calibrated(model, rows, quantize_all=True) for rows in (batches, changed))
    assert not torch.equal(first.bias, second.bias)


def test_what_padding_holds_changes_nothing():
    class Tokens(nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x) * attention_mask[..., None]

    torch.manual_seed(0)
    model, x = Tokens(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), torch.randn(100, 5, 8)
    mask = (torch.arange(5) < torch.randint(1, 6, (100, 1))).long()
    first, second = (
        calibrated(model, [{"x": rows, "attention_mask": mask}], quantize_all=True)
        for rows in (x, x + 50 * (1 - mask[..., None]))
    )
    torch.testing.assert_close(first(x, mask), second(x, mask))


@pytest.mark.parametrize("rows", ["eight", "repeated", "constant"])
def test_poor_rows_give_a_finite_model_and_a_note(rows):
    model, x = trained(), split("train")[0]
    with torch.no_grad():
        model[0][1].weight[:3] = 0  # Dead channels.
    batch = {"eight": x[:8], "repeated": x[:1].repeat(200, 1, 1, 1), "constant": 0 * x[:200]}[rows]
    quantized = qt.convert(model, (x[:8],))
    with pytest.warns(UserWarning, match="too few or too alike"):
        qt.finetune(quantized, [batch], model, epochs=0)
    assert error(quantized, model, x[:500]) < 1


@pytest.mark.slow
def test_a_fit_goes_on_from_any_stop():
    model, batches = trained(), [next(iter(loader(labels=False)))[0]]
    whole, states = qt.convert(model, batches[0], "tnn"), {}
    reference = type(whole)(whole.quantization.capture, dict(model.state_dict()), {}).eval()
    feeds = [calibration.FeedBatch({"input": batches[0]}, None)]

    def remember(done):
        states[done] = copy.deepcopy(whole.state_dict())

    calibration.Calibration(whole, reference, lambda: feeds).fit(0, remember)
    for done in (2, 3):
        resumed = qt.convert(model, batches[0], "tnn")
        resumed.load_state_dict(states[done])
        calibration.Calibration(resumed, reference, lambda: feeds).fit(done)
        assert same_state(resumed.state_dict(), whole.state_dict())


def test_a_table_is_rounded_for_the_directions_that_reach_the_output():
    torch.manual_seed(0)
    model, ids = (
        nn.Sequential(nn.Embedding(300, 32), nn.Linear(32, 4)),
        torch.randint(300, (500, 6)),
    )
    rounded = error(qt.convert(model, (ids,), "twn"), model, ids)
    assert error(calibrated(model, ids.split(100)), model, ids) < 0.3 * rounded


def test_rows_beyond_the_room_for_them_are_left_out_with_a_note(monkeypatch):
    monkeypatch.setattr(lockstep, "MOST_DISK_BYTES", 16 * 8 * 250)
    monkeypatch.setattr(lockstep, "MEMORY_BYTES", 0)
    with pytest.warns(UserWarning, match="Calibration used 300 rows"):
        calibrated(nn.Linear(8, 8), torch.randn(900, 8).split(100), quantize_all=True)


def test_rows_that_the_time_limit_leaves_unread_get_a_note():
    model, batches = nn.Linear(8, 8), list(torch.randn(900, 8).split(100))
    quantized = qt.convert(model, batches[0], "twn", quantize_all=True)
    with pytest.warns(UserWarning) as notes:
        qt.finetune(quantized, batches, model, epochs=0, time_limit=1e-9)
    assert any("used 100 rows, as the time limit" in str(note.message) for note in notes)


def test_time_spent_on_a_table_does_not_cost_the_layers_their_rows(monkeypatch):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
    batches = list(torch.randn(900, 8).split(100))
    unhurried, spent = calibrated(model, batches), []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(spent))
    for module in (run, pace):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(calibration.Calibration, "_fit_others", lambda self: spent.append(6000))
    quantized = qt.convert(model, batches[0], "twn")
    qt.finetune(quantized, batches, model, epochs=0, time_limit=10000)
    assert same_state(quantized.state_dict(), unhurried.state_dict())
