from pathlib import Path

import onnx
import pytest
import torch

from tests.trained_models import trained

pytestmark = pytest.mark.slow

DEFINITION = "from tests.trained_models import SmallCNN\n\ndef network():\n    return SmallCNN()\n"


def test_export_validate_and_inspect_after_the_weights_file_is_gone(command):
    Path("own_network.py").write_text(DEFINITION)
    torch.save(trained().state_dict(), "weights.pt")
    plan = command("inspect weights.pt --model own_network.py:network --scheme xnor --json").json
    assert (
        command(
            "convert weights.pt --model own_network.py:network --scheme xnor --plain-rounding"
        ).status
        == 0
    )
    Path("weights.pt").unlink()
    first = Path("weights.xnor.onnx").read_bytes()
    assert 0.8 < plan["predicted_bytes"] / len(first) < 1.25
    assert command("export weights.xnor.safetensors -o again.onnx").status == 0
    assert Path("again.onnx").read_bytes() == first
    listed = command("inspect again.onnx --json").json["layers"]
    assert [(layer["name"], layer["bytes"]) for layer in listed][1] == ("1.0", 16 * 9)
    assert listed[1]["node"] in command("inspect again.onnx").out
    assert "passed" in command("validate weights.xnor.onnx").out
    assert "--checkpoint" in command("validate again.onnx").err

    file = onnx.load("again.onnx")
    packed = next(t for t in file.graph.initializer if list(t.dims) == [16, 9])
    packed.raw_data = bytes([packed.raw_data[0] ^ 1]) + packed.raw_data[1:]
    onnx.save(file, "again.onnx")
    ran = command("validate again.onnx --checkpoint weights.xnor.safetensors")
    assert ran.status == 1 and "Layer 1.0" in ran.err


def test_export_in_another_packing(command):
    assert command("convert model.pt --plain-rounding").status == 0
    assert command("export model.ttq.safetensors --packing coded").status == 0
    assert "_coded_" in command("inspect model.ttq.onnx --json").json["layers"][1]["node"]
    assert "passed" in command("validate model.ttq.onnx").out
    assert "--packing fixed" in command("export model.ttq.safetensors --packing zip").err


@pytest.mark.filterwarnings("error:The ort target")
def test_every_command_prints_the_notes_of_validation(command):
    for line in (
        "convert model.pt --plain-rounding --target ort",
        "export model.ttq.safetensors --target ort",
        "validate model.ttq.onnx",
    ):
        assert "Note: The ort target gains nothing" in command(line).out
