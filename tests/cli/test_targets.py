import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from tests.trained_models import split

pytestmark = pytest.mark.slow

LINE = "convert model.pt --data train.npz --eval-data test.npz --plain-rounding --json"


def accuracy_row_by_row(path):
    session, (x, y) = onnxruntime.InferenceSession(path), split("test")
    logits = np.concatenate([session.run(None, {"input": row.numpy()})[0] for row in x.split(1)])
    return 100 * np.mean(logits.argmax(1) == y.numpy())


def test_a_standard_file_is_scored_itself_and_timed_beside_int8(command):
    result = command(f"{LINE} --scheme ttq --activations int8 --target standard").json
    found = accuracy_row_by_row(result["files"]["onnx"])
    assert result["quality"]["quantized"] == pytest.approx(found, abs=0.11)
    assert result["int8"] and sorted(result["latency_ms"]) == ["float", "quantized"]
    again = command("export model.ttq.safetensors --target standard --json").json
    assert again["files"]["onnx"] == "model.ttq.standard.onnx"


def test_a_qonnx_file_is_scored_although_it_takes_one_row(command):
    result = command(f"{LINE} --scheme tnn --target qonnx").json
    found = accuracy_row_by_row(result["files"]["onnx"])
    assert result["quality"]["quantized"] == pytest.approx(found, abs=0.11)
    assert not (result["int8"] or result["latency_ms"] or result["size_ratio"])


def test_a_c_source_is_written_scored_and_validated_again(command, folder):
    result = command(f"{LINE} --scheme tnn --target c -o net.c").json
    assert {path.suffix for path in folder.glob("net.*")} == {
        ".c",
        ".h",
        ".html",
        ".safetensors",
        ".toml",
    }
    assert result["quantized_bytes"] == result["validation"]["flash_bytes"]
    assert result["quality"]["rows"] == 1000 and not result["latency_ms"]
    assert "Validation passed, compiled with" in command("validate net.c").out
    summary = command("export net.safetensors --target c -o again.c").out
    assert "Flash" in summary and "RAM" in summary and (folder / "again.h").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target qonnx --max-size 8x", "stores every weight as a float"),
        ("-o net.c", "add --target c"),
        ("--target c -o net.onnx", "ends in .c"),
        ("--target c -o main.c", "main.c was not written by quantize-tool"),
    ],
)
def test_flags_that_do_not_suit_the_target_are_refused(command, folder, flags, message):
    (folder / "main.c").write_text("int main(void) { return 0; }")
    before = set(folder.iterdir())
    ran = command(f"convert model.pt {flags}")
    assert ran.status == 2 and message in " ".join(ran.err.split())
    assert set(folder.iterdir()) == before


def test_a_model_that_the_target_cannot_hold_leaves_no_file(command, folder):
    torch.save(nn.Sequential(nn.Conv3d(1, 4, 2)), folder / "volume.pt")
    before = set(folder.iterdir())
    ran = command("convert volume.pt --input-shape 1,1,3,3,3 --plain-rounding --target c")
    assert ran.status == 2 and "Conv3d" in ran.err
    assert set(folder.iterdir()) == before
