import json
import sys

import onnx
import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool import targets
from quantize_tool.targets.registry import find_target, target_names
from tests.small_models import seeded

TOY = """
from dataclasses import replace

from quantize_tool.formats.layers import STANDARD_DOMAIN
from quantize_tool.targets.nodes import write_steps
from quantize_tool.targets.onnx_target import OnnxTarget
from quantize_tool.validation.checks import validate_own_nodes


def all_binary(sites, plan, recipe, note):
    return {name: replace(config, scheme="binary") for name, config in plan.items()}


def sign(graph):
    graph.model.metadata_props["signed"] = "toy"


def write(graph):
    write_steps(graph, lambda writer, layer, inputs: writer.node(layer, STANDARD_DOMAIN, *inputs))


def check(exported):
    return replace(validate_own_nodes(exported), notes=("Checked as a toy.",))


TARGET = OnnxTarget("toy", plan_rules=(all_binary,), passes=(sign,), write=write, check=check)
"""


@pytest.fixture
def toy_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "targets" / "toy").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "target.py").write_text(TOY)
    monkeypatch.setattr(targets, "__path__", [*targets.__path__, str(folder.parent)])
    yield
    for name in ("toy", "toy.target"):
        sys.modules.pop(f"{targets.__name__}.{name}", None)


def test_each_target_is_named_after_its_folder():
    names = target_names()
    assert names == ["portable", "c", "ort", "qonnx", "standard"]
    assert [find_target(name).name for name in names] == names


@pytest.mark.slow
def test_a_new_target_is_one_folder(toy_folder, tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)))
    x, path = torch.randn(32, 8), tmp_path / "m.onnx"
    result = qt.quantize(model, x, "twn", epochs=0, target="toy", output=path)
    assert result.target == "toy" and "Checked as a toy." in result.notes
    assert result.quantized_bytes == path.stat().st_size
    assert {layer.encoding for layer in qt.read_layers(path)} == {"binary"}
    with pytest.warns(UserWarning, match="Checked as a toy"):
        qt.export(result.model, x, again := tmp_path / "again.onnx", target="toy")
    facts = {entry.key: entry.value for entry in onnx.load(again).metadata_props}
    assert facts["signed"] == json.loads(facts["quantize_tool.target"]) == "toy"
    assert qt.validate(result.model, x, again).notes == ("Checked as a toy.",)
