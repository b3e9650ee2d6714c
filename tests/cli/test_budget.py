"""Widths chosen for a size, or for a drop in the score."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import quantize_tool as qt
from quantize_tool.run.run import Run
from quantize_tool.search import budget
from quantize_tool.search.widths import WidthFrontier
from quantize_tool.training.tuning import Tuner

LINE = "convert model.pt --data train.npz --epochs 0 --batch-size 500 --json"


@pytest.mark.slow
def test_layers_are_raised_until_the_drop_is_met(command):
    # With 8-bit first and last layers, binary weights alone meet the drop on some processors.
    result = command(
        f"{LINE} --max-drop 1.0 --packing fixed --quantize-all --val-data test.npz"
    ).json
    assert result["quality"]["float_model"] - result["quality"]["quantized"] <= 1.0
    assert "raised to meet the allowed drop" in {layer["reason"] for layer in result["layers"]}


@pytest.mark.slow
def test_a_wide_drop_stays_binary_and_says_what_was_rough(command, monkeypatch):
    monkeypatch.setattr(Run, "for_stage", lambda run, stage: replace(run, deadline=0.0))
    result = command(f"{LINE} --max-drop 90 --packing fixed").json
    assert [layer["scheme"] for layer in result["layers"]] == ["int8", "binary", "binary", "int8"]
    for words in ("the float model has seen", "layers were weighed on", "calibration short"):
        assert any(words in note for note in result["notes"])


def test_a_missed_drop_exits_1_and_writes_nothing(command, folder, monkeypatch):
    monkeypatch.setattr(budget, "MOST_ROUNDS", 1)
    monkeypatch.setattr(WidthFrontier, "quick_fits", 0)
    ran = command(f"{LINE} --max-drop 0.1 --scheme xnor --val-data test.npz")
    assert ran.status == 1 and "No model came within 0.1 points" in ran.err
    assert not list(folder.glob("model.xnor*"))


@pytest.mark.slow
def test_a_drop_is_met_with_fewer_bits_the_wider_it_is(command):
    tight, wide = (command(f"{LINE} --max-drop {n} --val-data test.npz").json for n in (1, 20))
    assert tight["quality"]["float_model"] - tight["quality"]["quantized"] <= 1.0
    assert {layer["scheme"] for layer in tight["layers"]} == {"coded"}
    assert wide["quantized_bytes"] < tight["quantized_bytes"]


@pytest.mark.slow
def test_the_smallest_size_that_a_refusal_names_can_be_had(command):
    least = re.search(r"Ask for\s+([\d.]+kB)", command(f"{LINE} --max-size 1kB").err)[1]
    assert command(f"{LINE} --max-size {least}").json["quantized_bytes"] <= 1000 * float(least[:-2])


@pytest.mark.slow
def test_a_size_out_of_reach_names_one_that_is_and_the_file_keeps_to_its_allowance(command):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tuner, "prepare", lambda *args: pytest.fail("fitting started"))
        ran = command(f"{LINE} --max-size 1kB --packing fixed")
    assert ran.status == 2
    allowed = int(1000 * float(re.search(r"Ask for\s+([\d.]+)kB", ran.err)[1])) + 3400
    result = command(f"{LINE} --max-size {allowed}B --packing fixed -o sized.onnx").json
    size = Path("sized.onnx").stat().st_size
    assert allowed - 3400 < size <= allowed
    # Four small layers may have no choice of widths that comes close.
    assert (size < 0.95 * allowed) == any("too few or too unequal" in n for n in result["notes"])
    chosen = {layer["name"]: layer["scheme"] for layer in result["layers"]}
    recipe = qt.Recipe.load(result["files"]["recipe"])
    assert {name: table["weights"] for name, table in recipe.layers.items()} == chosen
    assert set(chosen.values()) != {"binary"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("3", "such as 3MB"),
        ("3MB --max-drop 1", "one of them"),
        ("9x --plain-rounding", "epochs 0"),
    ],
)
def test_a_size_that_cannot_be_used_exits_2(command, flags, message):
    ran = command(f"convert model.pt --max-size {flags}")
    assert ran.status == 2 and message in " ".join(ran.err.split())
