from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import quantize_tool as qt
from quantize_tool.inputs import Split
from quantize_tool.job.class_order import _moves
from quantize_tool.support.errors import InputError
from tests.job.test_pixel_check import opened

NAMES = ["red", "green", "blue"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def brightest_channel():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3, 3, bias=False))
    model[1].weight.data = 4 * torch.eye(3)
    return model.eval()


def colours(counts=(20, 20, 20)):
    labels = torch.arange(3).repeat_interleave(torch.tensor(counts))
    return torch.eye(3)[labels] * 0.6 + 0.3 * torch.rand(len(labels), 3), labels


def as_arrays(x, y):
    return x, np.array(NAMES)[y]


def as_table(x, y):
    lines = (f"{r},{g},{b},{NAMES[n]}\n" for (r, g, b), n in zip(x.tolist(), y, strict=True))
    Path("rows.csv").write_text("".join(["r,g,b,label\n", *lines]))
    return "rows.csv"


def as_folders(x, y):
    for row, (pixel, label) in enumerate(zip(x, y, strict=True)):
        (folder := Path("set", NAMES[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * pixel).byte().view(1, 1, 3).numpy()).save(folder / f"{row}.png")
    return "set"


def as_dataset(x, y):
    dataset = TensorDataset(x, 2 - y)
    dataset.classes = sorted(NAMES)
    return dataset


@pytest.mark.parametrize("stored", [as_arrays, as_table, as_folders, as_dataset])
def test_another_order_stops_and_the_flag_sets_it(stored):
    data = stored(*colours())
    with pytest.raises(InputError, match=r"--classes red,green,blue$"):
        opened(brightest_channel(), data, channel_order="rgb")
    job, _ = opened(brightest_channel(), data, classes="red,green,blue")
    batch = job.rows(Split.TRAINING).take(range(60))
    assert torch.equal(batch.labels, batch.args[0].flatten(1).argmax(1))
    assert job.metadata["class_names"] == NAMES


def test_two_rare_classes_are_found_among_many_rows():
    with pytest.raises(InputError, match=r"`classes`|classes="):
        qt.quantize(brightest_channel(), as_arrays(*colours((9, 5000, 9))), listener=qt.Listener())


@pytest.mark.parametrize(
    ("classes", "message"),
    [("red,green,blue,grey", "4 names, but the model has 3"), ("a,b,c", "'blue', 'green'")],
)
def test_classes_must_suit_the_model_and_the_data(classes, message):
    with pytest.raises(InputError, match=message):
        opened(brightest_channel(), as_arrays(*colours()), classes=classes)


def test_numerals_are_names_too():
    x, y = colours()
    job, _ = opened(brightest_channel(), (x, y + 1), classes=[1, 2, 3])
    assert torch.equal(job.rows(Split.TRAINING).take(range(60)).labels, y)


@pytest.mark.parametrize(
    ("counts", "moves"),
    [
        ([[63, 1], [45, 19]], {}),  # It favours the common class.
        ([[1, 63], [19, 45]], {0: 1, 1: 0}),
        ([[0, 64], [0, 64]], {}),
        ([[0, 2], [2, 0]], {}),
        (torch.eye(30).roll(1, 1).tolist(), {n: (n + 1) % 30 for n in range(30)}),
    ],
)
def test_only_clear_evidence_moves_a_class(counts, moves):
    assert _moves(torch.tensor(counts).float()) == moves
