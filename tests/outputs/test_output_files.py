"""What becomes of a user's files that have the names of ours, and what ours give away."""

import shutil
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.outputs.output_files import OutputFiles
from quantize_tool.runtime.reader import stored_files
from quantize_tool.targets import writing
from quantize_tool.targets.registry import find_target

X = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 3)).eval()


def quantize(model, scheme="twn", **options):
    options = {"output": "model.onnx", "listener": qt.Listener(), "task": "classes"} | options
    return qt.quantize(model, X, scheme, plain_rounding=True, **options)


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_users_weights_and_an_edited_recipe_stay_and_the_notes_give_the_new_names(model):
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    first = quantize(model)
    assert first.files["checkpoint"] == "model.onnx.safetensors"
    assert "The new file is model.onnx.safetensors." in str(first)
    with Path("model.recipe.toml").open("a") as recipe:
        recipe.write("# mine\n")
    before = contents()
    second = quantize(model, "binary")
    after = contents()
    assert second.files == first.files | {"recipe": "model.onnx.recipe.toml"}
    assert {name for name in after if after[name] != before.get(name)} == {*second.files.values()}
    assert qt.Recipe.load("model.onnx.recipe.toml").scheme == "binary"
    with pytest.raises(qt.InputError, match="It is not replaced"):
        qt.save(second.model, "model.safetensors")
    assert contents() == after


@pytest.mark.slow
def test_a_main_file_that_is_the_users_is_refused_by_name_and_avoided_by_default(model):
    qt.export(qt.convert(model, X), X, "model.twn.onnx")
    edited = onnx.load("model.twn.onnx")
    edited.doc_string = "mine"
    onnx.save(edited, "model.twn.onnx")
    before = contents()
    with pytest.raises(qt.InputError, match="has changed since"):
        quantize(model, output="model.twn.onnx")
    assert quantize(model, output=None).files["onnx"] == "model.twn.2.onnx"
    assert before.items() <= contents().items()


@pytest.mark.parametrize("version", ["version1", "version2"])
def test_an_export_of_an_earlier_release_counts_as_ours(model, version):
    shutil.copy(next((FIXTURES / version).glob("*.onnx")), "model.onnx")
    assert OutputFiles.beside(Path(), "model", "", find_target()).main == Path("model.onnx")


@pytest.mark.slow
def test_a_run_that_stops_while_measuring_replaces_nothing(model):
    class Stop(qt.Listener):
        def progress(self, stage, done, *rest):
            if (stage, done) == ("Measuring", 1):
                raise KeyboardInterrupt

    quantize(model)
    before = contents()
    with pytest.raises(KeyboardInterrupt):
        quantize(model, "binary", listener=Stop())
    assert contents() == before


@pytest.mark.slow
def test_an_export_takes_the_pages_of_the_file_that_it_replaces_with_it(model):
    assert {"report", "rows"} < quantize(model).files.keys()
    qt.export(qt.convert(model, X, "binary"), X, "model.onnx")
    assert contents().keys() == {"model.onnx", "model.safetensors", "model.recipe.toml"}


def test_edited_external_data_is_neither_replaced_nor_removed(model, monkeypatch):
    monkeypatch.setattr(writing, "SINGLE_FILE_LIMIT", 100)
    qt.export(small := qt.convert(model, X), X, "model.onnx")
    (data := stored_files("model.onnx")[1]).write_text("mine")
    qt.export(small, X, "model.onnx")
    assert data.read_text() == "mine" and qt.validate(small, X, "model.onnx").batch_sizes


@pytest.mark.slow
def test_no_output_holds_an_absolute_path(model, tmp_path):
    torch.save(model, source := tmp_path / "net.pt")
    torch.save({"x": X}, data := tmp_path / "rows.pt")
    (folder := tmp_path / "out").mkdir()
    (folder / "net.html").write_text("A note will name this file.")
    options = {"plain_rounding": True, "listener": qt.Listener(), "output": folder / "net.onnx"}
    result = qt.quantize(source, data, "binary", eval_data=data, **options)
    assert any(str(tmp_path) in note for note in result.notes)
    for file in result.files.values():
        assert tmp_path.name.encode() not in Path(file).read_bytes()
