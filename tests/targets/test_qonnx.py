from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import quantize_tool as qt
from quantize_tool.api.exporting import export_quietly
from quantize_tool.targets.qonnx import validation
from tests.small_models import edited_copy
from tests.targets import circuits, networks


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, x = networks.coarse_images()
    path = tmp_path_factory.mktemp("qonnx") / "model.onnx"
    result = export_quietly(model, (x,), path, "qonnx")
    return SimpleNamespace(model=model, x=x, path=path, result=result)


@pytest.fixture
def without_package(monkeypatch):
    monkeypatch.setattr(validation, "find_spec", lambda name: None)


@pytest.mark.slow
def test_every_layer_is_the_portable_one():
    for layer in networks.every_layer():
        networks.assert_like_portable(layer, "qonnx")


@pytest.mark.slow
def test_the_file_has_the_form_that_finn_takes(exported):
    assert exported.result.input_shapes == {"image": [1, 2, 12, 12]}
    assert exported.result.batch_sizes == (1,) and exported.result.largest_difference < 1e-4
    graph = onnx.load(exported.path).graph
    arrays = {tensor.name for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.op_type in ("Conv", "MatMul"):
            assert producers[node.input[1]].input[0] in arrays
    circuits.assert_finn_takes(exported.path)
    assert "2 layer(s), such as left.0, is not quantized by a Quant" in exported.result.notes[-1]


@pytest.mark.parametrize(("network", "scheme"), [("plain", "tnn"), ("residual", "twn")])
@pytest.mark.slow
def test_unsigned_levels_follow_a_relu_of_their_own(network, scheme, tmp_path):
    circuits.exported(getattr(circuits, network), scheme, path := tmp_path / "m.onnx")
    circuits.assert_finn_takes(path)
    nodes = onnx.load(path).graph.node
    pool = next(node for node in nodes if node.op_type == "MaxPool")
    source = next(node.op_type for node in nodes if node.output[0] == pool.input[0])
    assert source == ("Quant" if network == "plain" else "BatchNormalization")


def test_tables_shared_weights_and_recurrent_layers(tmp_path):
    model, ids = networks.sequences()
    assert export_quietly(model, (ids,), tmp_path / "m.onnx", "qonnx").largest_difference < 1e-4


def test_without_the_package_validation_says_so(exported, without_package):
    notes = qt.validate(exported.model, (exported.x,), exported.path).notes
    assert "The qonnx package is not installed" in notes[-1]


@pytest.mark.parametrize(
    ("node", "operand", "message"),
    [
        ("outer.0#levels", 0, "its weights differ"),
        ("down.0#input", 1, "differs between onnxruntime and PyTorch"),
    ],
)
def test_a_corrupt_array_is_caught(exported, node, operand, message, tmp_path):
    def edit(file):
        name = next(found for found in file.graph.node if found.name == node).input[operand]
        tensor = next(tensor for tensor in file.graph.initializer if tensor.name == name)
        array = numpy_helper.to_array(tensor).copy()
        array.flat[0] *= 1.2
        tensor.CopyFrom(numpy_helper.from_array(array, name))

    path = edited_copy(exported.path, tmp_path / "m.onnx", edit)
    with pytest.raises(qt.ValidationError, match=message):
        qt.validate(exported.model, (exported.x,), path)


def test_the_package_is_really_asked(exported, monkeypatch):
    bipolar = pytest.importorskip("qonnx.custom_op.general.bipolar_quant")
    monkeypatch.setattr(bipolar, "binary_quant", lambda x, scale: np.ones_like(x))
    with pytest.raises(qt.ValidationError, match="between qonnx's executor and PyTorch"):
        qt.validate(exported.model, (exported.x,), exported.path)


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 4)

    def forward(self, x):
        y = self.score(x)
        return y * torch.nonzero(y > 0).sum()


def test_a_shape_that_depends_on_the_data_is_refused_and_leaves_no_file(tmp_path):
    model = qt.convert(Selecting().eval(), (x := torch.randn(3, 4),), "twn")
    with pytest.raises(qt.InputError, match=r"NonZero after layer score: .* depends on the data"):
        qt.export(model, (x,), tmp_path / "m.onnx", target="qonnx")
    assert not list(tmp_path.iterdir())
