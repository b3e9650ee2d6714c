"""A model whose batch is on the second axis, as PyTorch's recurrent layers have it by default."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from quantize_tool.fitting import synthesis
from quantize_tool.runtime.reader import read_input_shapes

pytestmark = pytest.mark.slow

CODE = """
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gru, self.head = nn.Linear(5, 8), nn.GRU(8, 8), nn.Linear(8, 3)
    def forward(self, x, state):
        return self.head(self.gru(self.first(x), state)[0][-1])
"""
LINE = "convert gru.pt --model gru.py:Model --json"


@pytest.fixture(autouse=True)
def model_files(folder):
    Path("gru.py").write_text(CODE)
    exec(CODE, names := {})
    torch.save(names["Model"]().state_dict(), "gru.pt")


def test_it_is_tuned_scored_and_timed_along_its_own_batch(command, monkeypatch):
    monkeypatch.setattr(synthesis, "_BUDGET", 1)
    result = command(f"{LINE} --input-shape 6,1,5 --input-shape 1,1,8 --epochs 0").json
    assert result["quality"]["rows"] == 128
    shapes = read_input_shapes(onnx.load("gru.ttq.onnx"))
    assert {name: list(shape) for name, shape in shapes.items()} == {
        "x": ["size1", "batch", 5],
        "state": [1, "batch", 8],
    }
    timed = command("bench gru.ttq.onnx --batch 4 --json").json["results"][0]
    assert timed["input_shapes"] == {"x": [6, 4, 5], "state": [1, 4, 8]}
    assert command("validate gru.ttq.onnx").status == 0
    assert command(f"{LINE} --input-shape 6,1,5 --input-shape 1,1,8 --epochs 1").json["steps"] > 0


def test_rows_on_the_first_axis_are_not_taken_for_time_steps(command):
    Path("plain.py").write_text(CODE.replace(", state", ""))
    np.savez("rows.npz", x=np.random.default_rng(0).normal(size=(40, 6, 5)).astype("f"))
    result = command("convert gru.pt --model plain.py:Model --data rows.npz --epochs 1 --json").json
    assert result["quality"]["rows"] == 40
    assert list(read_input_shapes(onnx.load("gru.ttq.onnx"))["x"])[1:] == ["batch", 5]
