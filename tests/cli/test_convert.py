import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from quantize_tool import Recipe, ValidationError
from quantize_tool.api import fitting, quantizing
from quantize_tool.fitting import synthesis
from quantize_tool.training import budget, defaults
from quantize_tool.training.settings import Settings
from tests.trained_models import accuracy, split, trained


def test_the_main_job_as_a_subprocess(folder):
    original = (folder / "model.pt").read_bytes()
    line = "convert model.pt --scheme ttq --data train.npz --eval-data test.npz --epochs 2 --json"
    script = Path(sys.executable).with_name("quantize-tool")
    done = subprocess.run([script, *line.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    x, y = split("test")
    logits = onnxruntime.InferenceSession("model.ttq.onnx").run(None, {"input": x.numpy()})[0]
    quality = result["quality"]
    assert quality["quantized"] == pytest.approx(
        100 * np.mean(logits.argmax(1) == y.numpy()), abs=0.11
    )
    assert quality["float_model"] == pytest.approx(accuracy(trained()), abs=0.11)
    assert quality["quantized"] > quality["float_model"] - 2
    assert (
        result["quantized_bytes"]
        == Path("model.ttq.onnx").stat().st_size
        < result["float_bytes"] / 2
    )
    assert [layer["scheme"] for layer in result["layers"]] == ["int8", "ttq", "ttq", "int8"]
    assert "loss" in done.stderr and "rows/s" in done.stderr
    assert (folder / "model.pt").read_bytes() == original
    written = {path.name.removeprefix("model.ttq.") for path in folder.glob("*ttq*")}
    assert written == {"onnx", "safetensors", "recipe.toml", "html"}


def test_the_bare_command_says_what_it_assumed(command, monkeypatch):
    monkeypatch.setattr(synthesis, "_BUDGET", 1)
    monkeypatch.setattr(defaults, "_FEW_ROW_STEPS", 10)
    ran = command("convert model.pt --scheme ttq")
    assert ran.status == 0
    assert "Inferred the input shape 1,1,28,28" in ran.err
    assert "No real data was used: the figures come from synthetic inputs" in ran.out
    assert "Accuracy" not in ran.out


def test_an_edited_recipe_is_followed_and_left_as_it_is(command):
    assert (
        command("convert model.pt --scheme binary --plain-rounding --keep 1=float -o a.onnx").status
        == 0
    )
    path = Path("a.recipe.toml")
    assert Recipe.load(path).layers["1.0"]["weights"] == "float"
    edited = path.read_text().replace('weights = "binary"', 'weights = "twn"  # mine')
    path.write_text(edited)
    result = command(
        "convert model.pt --recipe a.recipe.toml --plain-rounding -o a.onnx --json"
    ).json
    assert [layer["scheme"] for layer in result["layers"]] == ["int8", "float", "twn", "int8"]
    assert path.read_text() == edited


def test_a_failed_export_keeps_the_earlier_result_and_the_new_checkpoint(command, monkeypatch):
    def fail(*args, **kwargs):
        raise ValidationError("Mismatch.")

    for suffix in ("onnx", "safetensors"):
        Path(f"model.ttq.{suffix}").write_text("earlier")
    monkeypatch.setattr(quantizing, "export_quietly", fail)
    ran = command("convert model.pt --plain-rounding")
    assert ran.status == 1 and "model.ttq.state/model.ttq.safetensors" in ran.err
    assert {Path(f"model.ttq.{suffix}").read_text() for suffix in ("onnx", "safetensors")} == {
        "earlier"
    }
    assert command("export model.ttq.state/model.ttq.safetensors -o saved.onnx").status == 0


def test_wrong_preprocessing_is_suspected(command):
    x, y = split("test")
    np.savez("raw.npz", x=-255 * x.numpy(), y=y.numpy())
    assert "near chance" in command("convert model.pt --plain-rounding --eval-data raw.npz").err


class TestBudget:
    LINE = "convert model.pt --data train.npz --epochs 0 --json --max-drop"

    def test_layers_are_raised_until_it_is_met(self, command):
        result = command(f"{self.LINE} 1.5 --val-data test.npz").json
        assert result["quality"]["float_model"] - result["quality"]["quantized"] <= 1.5
        assert "raised to meet --max-drop" in {layer["reason"] for layer in result["layers"]}

    def test_a_ranking_that_is_cut_short_says_so(self, command, monkeypatch):
        monkeypatch.setattr(Settings, "deadline_for", lambda *args: 0.0)
        notes = command(f"{self.LINE} 3 --val-data test.npz").json["notes"]
        assert any("while the layers were ranked" in note for note in notes)

    def test_a_wide_one_stays_binary_and_warns_of_training_rows(self, command):
        result = command(f"{self.LINE} 60").json
        assert [layer["scheme"] for layer in result["layers"]] == [
            "int8",
            "binary",
            "binary",
            "int8",
        ]
        assert any("the float model has seen" in note for note in result["notes"])

    def test_a_missed_one_exits_1_and_writes_nothing(self, command, folder, monkeypatch):
        monkeypatch.setattr(budget, "MOST_ROUNDS", 1)
        ran = command(f"{self.LINE} 0.1 --val-data test.npz")
        assert ran.status == 1 and "No model came within 0.1 points" in ran.err
        assert not list(folder.glob("model.mixed*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("absent.pt", "absent.pt"),
        ("model.pt --scheme int3", "Choose from ttq, twn"),
        ("model.pt --activations half", "Choose from float, int8"),
        ("model.pt --data absent.npz", "absent.npz"),
        ("model.pt --data wide.npz", "shape"),
        ("model.pt --data train.npz --eval-data wide.npz", "--eval-data"),
        ("model.pt --keep nothing", "matches no layer"),
        ("model.pt --input-shape 1,3,28,28", "does not run on inputs of this shape"),
        ("model.pt --input-shape big", "as in 1,3,224,224"),
        ("model.pt -o absent/out.onnx", "Choose a folder that exists"),
        ("model.pt -o model.pt", "ends in .onnx"),
        ("model.pt --time-limit 10", "Give a unit"),
        ("model.pt --lr -1", "above 0"),
        ("model.pt --device tpu", "Choose from auto"),
        ("model.pt --target gpu", "Choose from portable"),
        ("model.pt --recipe absent.toml", "absent.toml"),
        ("empty.pt", "nothing to quantize"),
        ("empty.pt --input-shape 1,4", "nothing to quantize"),
        ("odd.pt", "--input-shape"),
    ],
)
def test_bad_input_exits_2_before_any_work(command, folder, monkeypatch, flags, message):
    monkeypatch.setattr(fitting, "build", lambda *args: pytest.fail("work started"))
    np.savez("wide.npz", x=np.zeros((4, 2, 9, 5), "f"))
    torch.save(nn.Sequential(nn.ReLU()), "empty.pt")
    torch.save(
        nn.Sequential(
            nn.Conv2d(1, 1, 1),
            nn.Flatten(),
            nn.Linear(15, 2),
            nn.Unflatten(1, (1, 2)),
            nn.BatchNorm1d(1),
        ),
        "odd.pt",
    )
    before = set(folder.iterdir())
    ran = command(f"convert {flags}")
    assert ran.status == 2 and message in ran.err
    assert ran.out == "" and "Traceback" not in ran.err and len(ran.err) < 600
    assert set(folder.iterdir()) == before
