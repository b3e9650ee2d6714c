import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from quantize_tool import Recipe, ValidationError
from quantize_tool.assessment import measuring
from quantize_tool.fitting import synthesis
from quantize_tool.training import defaults
from tests.trained_models import accuracy, split, trained

OWN_FUNCTIONS = """
def rows(outputs, labels): return (outputs.argmax(1) == labels).float()
def hits(outputs, labels): return rows(outputs, labels).mean()
def raises(outputs, labels): return {}["logits"]
def silent(outputs, labels): pass
def nan(outputs, labels): return float("nan")
"""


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
    peer = result["int8"]
    assert peer["form"] == "static" and peer["bytes"] < result["float_bytes"]
    assert peer["score"] == pytest.approx(quality["float_model"], abs=1) and peer["latency_ms"] > 0
    assert "loss" in done.stderr and "rows/s" in done.stderr
    assert (folder / "model.pt").read_bytes() == original
    written = {path.name.removeprefix("model.ttq.") for path in folder.glob("*ttq*")}
    assert written == {"onnx", "safetensors", "recipe.toml", "html", "rows.html"}


@pytest.mark.slow
def test_the_bare_command_says_what_it_assumed(command, monkeypatch):
    monkeypatch.setattr(synthesis, "_BUDGET", 1)
    monkeypatch.setattr(defaults, "_FEW_ROW_STEPS", 10)
    ran = command("convert model.pt --scheme ttq")
    assert ran.status == 0
    assert "Inferred the input shape 1,1,28,28" in ran.err and "The task is classes" in ran.err
    assert ran.out.startswith(("Verdict: unmeasured", "Verdict: broken"))
    assert "No real data was used: the figures come from synthetic inputs" in ran.out
    assert "Accuracy" not in ran.out


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_failed_export_keeps_the_earlier_result_and_the_new_checkpoint(command, monkeypatch):
    def fail(*args, **kwargs):
        raise ValidationError("Mismatch.")

    earlier = command("convert model.pt --plain-rounding --json").json["files"].values()
    contents = {name: Path(name).read_bytes() for name in earlier}
    with monkeypatch.context() as failing:
        failing.setattr("quantize_tool.job.publishing.write_draft", fail)
        ran = command("convert model.pt --plain-rounding --quantize-all")
    assert ran.status == 1 and "model.ttq.state/model.ttq.safetensors" in ran.err
    assert {name: Path(name).read_bytes() for name in earlier} == contents
    assert command("export model.ttq.state/model.ttq.safetensors -o saved.onnx").status == 0


@pytest.mark.slow
def test_a_bad_result_says_so_first_and_names_a_command_that_runs(command):
    ran = command("convert model.pt --scheme xnor --plain-rounding --eval-data test.npz -o a.onnx")
    verdict, _, advice = ran.out.splitlines()[0].partition(" Try: ")
    assert ran.status == 0 and verdict.startswith("Verdict: broken. Accuracy is") and "±" in verdict
    assert verdict in Path("a.html").read_text("utf-8")
    assert sorted(advice.split(" --")) == [
        *("data YOUR_ROWS", "eval-data test.npz", "output a.onnx"),
        *("quantize-tool convert model.pt", "scheme xnor"),
    ]


@pytest.mark.slow
def test_closed_streams_and_a_latin_1_name_do_no_harm(command, folder, monkeypatch):
    name = os.fsdecode(b"caf\xe9")
    try:
        Path("model.pt").rename(f"{name}.pt")
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only UTF-8 names")
    monkeypatch.setattr(sys, "stdout", None)
    ran = command(f"convert {name}.pt --plain-rounding")
    assert ran.status == 0, ran.err
    assert command("validate caf_.ttq.onnx").status == 0
    assert "not valid UTF-8" in command(f"convert {name}.pt -o {name}.onnx").err


@pytest.mark.slow
def test_a_run_stopped_while_measuring_resumes_as_it_promises(command, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    line = "convert model.pt --data test.npz --epochs 1"
    monkeypatch.setattr(measuring, "score_outputs", interrupt)
    assert "--resume" not in command("convert model.pt --plain-rounding").err
    ran = command(line)
    assert ran.status == 130 and "--resume goes on" in ran.err
    assert "Resuming from" in command(f"{line} --resume").err


def test_inspect_offers_a_size_for_each_width(command):
    sizes = command("inspect model.pt --json").json["sizes"]
    assert list(sizes) == ["binary", "ternary", "ternary2", "int4", "int8"]
    assert list(sizes.values()) == sorted(set(sizes.values()))


def test_wrong_preprocessing_is_suspected(command):
    x, y = split("test")
    np.savez("raw.npz", x=-255 * x.numpy(), y=y.numpy())
    assert "near chance" in command("convert model.pt --plain-rounding --eval-data raw.npz").err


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
        ("model.pt --task painting", "Use classes, detection, embedding"),
        ("model.pt --task segmentation", "needs an image and an output"),
        ("model.pt --data train.npz --task regression", "targets shaped like the output"),
        ("model.pt --data train.npz --metric own.py:raises", "failed (KeyError: 'logits')"),
        ("model.pt --data train.npz --metric own.py:silent", "returned None"),
        ("model.pt --data train.npz --metric own.py:nan", "nan for the float model"),
        ("model.pt --data train.npz --metric own.py:rows", "tensor of shape [32]"),
        ("model.pt --data train.npz --metric own.py:absent", "has no 'absent'"),
        ("model.pt --metric own.py:hits", "--metric needs labels"),
        ("model.pt --data train.npz --loss own.py:hits", "no gradient"),
        ("model.pt --data beyond.npz", "beyond.npz: Row 77 has the label 10"),
        ("empty.pt", "nothing to quantize"),
        ("empty.pt --input-shape 1,4", "nothing to quantize"),
        ("odd.pt", "--input-shape"),
    ],
)
def test_bad_input_exits_2_before_any_work(command, folder, monkeypatch, flags, message):
    monkeypatch.setattr("quantize_tool.job.job.build", lambda *args: pytest.fail("work started"))
    np.savez("wide.npz", x=np.zeros((4, 2, 9, 5), "f"))
    np.savez("beyond.npz", x=split("test")[0][:99], y=10 * (np.arange(99) == 77))
    Path("own.py").write_text(OWN_FUNCTIONS)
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
