"""The standard target in OpenVINO, and in onnxruntime on a processor without VNNI."""

import collections
import json
import platform
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import quantize_tool as qt
from quantize_tool.api.exporting import export_quietly
from quantize_tool.runtime.layer_table import layer_table
from tests.deployment.conftest import run
from tests.small_models import seeded
from tests.targets.networks import unit

pytestmark = pytest.mark.deployment

PROGRAM = """
import json, sys, numpy, onnxruntime
sessions = [onnxruntime.InferenceSession(path) for path in sys.argv[1:]]
print(json.dumps([s.run(None, {"x": numpy.load("x.npy")})[0].tolist() for s in sessions]))
"""


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.outer = unit(3, 16), unit(16, 16), unit(16, 16)
        self.hidden, self.head = nn.Linear(16, 32), nn.Linear(32, 10)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (self.outer(self.inner(x).relu()) + x).relu()
        return self.head(self.hidden(x.mean((2, 3))).relu())


@pytest.fixture(scope="module", params=["fixed", "coded"])
def exported(request, tmp_path_factory):
    x = torch.randn(5, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    model = qt.convert(seeded(Residual), (x,), "ttq", activations="int8", keep=["inner.0=ternary2"])
    path = tmp_path_factory.mktemp("runtimes") / "model.onnx"
    export_quietly(model, (x,), path, "standard", request.param)
    expected = qt.open_session(path).run(None, {"x": x.numpy()})[0]

    def error(found):
        return np.abs(found - expected).max() / np.abs(expected).max()

    return SimpleNamespace(path=path, x=x.numpy(), error=error)


def test_openvino_folds_the_weights_and_multiplies_in_integers(exported):
    import openvino

    compiled = openvino.Core().compile_model(
        exported.path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    facts = (node.get_rt_info() for node in compiled.get_runtime_model().get_ops())
    steps = collections.Counter(
        (fact["layerType"].astype(str), fact["runtimePrecision"].astype(str) in ("u8", "i8"))
        for fact in facts
    )
    assert "Gather" not in {kind for kind, _ in steps}
    if platform.machine() == "x86_64":
        assert steps["Convolution", True] == 3 and steps["FullyConnected", True] == 2
    assert exported.error(compiled([exported.x])[0]) < 0.02


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates an older x86")
def test_no_sum_overflows_without_vnni(exported, tmp_path):
    """A twin with doubled weights and halved steps shows that the emulator can overflow."""
    twin = onnx.load(exported.path)
    arrays = layer_table(twin)[0]["arrays"]
    for tensor in twin.graph.initializer:
        array = numpy_helper.to_array(tensor)
        if tensor.name == arrays["alphabets"]:
            array = (2 * array.astype(int)).clip(-127, 127).astype(np.int8)
        elif tensor.name == arrays["step"]:
            array = array / 2
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    onnx.save(twin, tmp_path / "twin.onnx")
    np.save(tmp_path / "x.npy", exported.x)
    emulated = ("qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", PROGRAM)
    ours, doubled = json.loads(run(*emulated, exported.path, "twin.onnx", cwd=tmp_path))
    assert exported.error(ours) < 0.005 < exported.error(doubled)
