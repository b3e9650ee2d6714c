import onnx
import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.targets import onnx_target
from tests.small_models import seeded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))


class Clipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        self.first.weight.data.clamp_(-0.3, 0.3)
        return self.last(self.first(x).relu())


def facts_of(model):
    modules = [(name, id(module), module.training) for name, module in model.named_modules()]
    return modules, {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def test_the_model_is_unchanged_during_and_after_an_export(tmp_path, monkeypatch):
    model = qt.convert(seeded(Clipping), X, "ttq", activations="int8", quantize_all=True).train()
    model.get_parameter("first.weight").data[0, 0] = 1
    before, during, load = facts_of(model), [], onnx_target.load_onnx
    monkeypatch.setattr(
        onnx_target, "load_onnx", lambda path: during.append(facts_of(model)) or load(path)
    )
    notes = qt.export(model, X, tmp_path / "m.onnx", target="standard").notes
    assert "became two whole levels" in notes[0]
    assert during == [before] and facts_of(model) == before


@pytest.mark.parametrize("target", ["portable", "ort", "standard", "qonnx"])
def test_validation_parses_the_file_once(target, tmp_path, monkeypatch):
    model = qt.convert(nn.Sequential(nn.Linear(8, 3)), X, "twn", quantize_all=True)
    qt.export(model, X, path := tmp_path / "m.onnx", target=target)
    parsed, parse = [], onnx.load_model_from_string
    monkeypatch.setattr(
        onnx, "load_model_from_string", lambda data: parsed.append(data) or parse(data)
    )
    qt.validate(model, X, path)
    assert parsed == [path.read_bytes()]
