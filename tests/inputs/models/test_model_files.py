import argparse
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from quantize_tool.inputs import ModelSource, build_architecture, loaded_from, parse_model_arguments
from quantize_tool.support.errors import InputError

X = torch.randn(5, 4)


@pytest.fixture
def net(save_net):
    return save_net("whole.pt")


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


@pytest.mark.parametrize("trust", [False, True])
def test_a_whole_module_from_the_current_folder(model_from, net, notices, trust):
    loaded = model_from("whole.pt", trust=trust)
    assert torch.equal(loaded.module(X), net(X)) and not loaded.module.training
    assert (loaded.stem, loaded.folder) == ("whole", Path())
    assert [file.name for file in loaded.files] == ["whole.pt", "net.py"]
    assert notices == ["Importing net.py."] and not Path("__pycache__").exists()


@pytest.mark.parametrize("trust", [False, True])
def test_a_class_saved_from_a_script_is_found_through_the_definition(model_from, save_net, trust):
    net = save_net("m.pt", module_name="__main__", width=7)
    with pytest.raises(InputError, match=r"--model FILE\.py:Net"):
        model_from("m.pt", trust=trust)
    assert torch.equal(model_from("m.pt", "net.py:Net", trust=trust).module(X), net(X))


@pytest.mark.parametrize("definition", ["net.py:Net", "net.py:build", "net:instance"])
def test_a_definition_is_a_class_a_factory_or_an_instance(model_from, net, definition):
    torch.save(net.state_dict(), "m.pt")
    assert torch.equal(model_from("m.pt", definition).module(X), net(X))


def test_a_definition_may_share_its_name_with_a_library(model_from, net):
    Path("net.py").rename("json.py")
    torch.save(net.state_dict(), "m.pt")
    assert torch.equal(model_from("m.pt", "json.py:Net").module(X), net(X))


@pytest.mark.parametrize(
    ("wrap", "notice"),
    [
        (lambda w: {"model_state_dict": w, "epoch": 3}, "under 'model_state_dict'"),
        (lambda w: {"ema": prefixed("x", w), "model": w}, "not those under ema"),
        (lambda w: {"run": {"generator": w}}, "under 'run.generator'"),
        (lambda w: prefixed("module._orig_mod.net.", w), "prefix 'module.net.'"),
        (lambda w: {k.replace(".", "._orig_mod."): v for k, v in w.items()}, "_orig_mod"),
        (
            lambda w: {
                "state_dict": {**prefixed("model.", w), "loss.weight": torch.ones(2)},
                "hyper_parameters": argparse.Namespace(rate=np.float64(0.1), sizes=np.arange(3)),
            },
            "outside 'model.': loss.weight",
        ),
    ],
)
def test_nested_and_prefixed_weights(model_from, net, notices, wrap, notice):
    torch.save(wrap(net.state_dict()), "m.ckpt")
    assert torch.equal(model_from("m.ckpt", "net.py:Net").module(X), net(X))
    assert notice in " ".join(notices)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "last.bias"}, r"1 missing \(last\.bias"),
        (lambda w: {**w, "third.weight": torch.ones(1)}, r"1 not in the model \(third\.weight"),
        (lambda w: {**w, "last.bias": torch.ones(9)}, r"last\.bias has shape \(9,\).*--model-arg"),
        (lambda w: prefixed("student.", w) | prefixed("teacher.", w), "several sets"),
        (lambda w: {"generator": w, "critic": w}, "several sets"),
        (lambda w: {**w, "last.bias": torch.full((2,), torch.nan)}, r"last\.bias .* NaN"),
        (lambda w: [1, 2], "no model or weights"),
    ],
)
def test_nothing_loads_partly(model_from, net, change, message):
    torch.save(change(net.state_dict()), "m.pt")
    with pytest.raises(InputError, match=message):
        model_from("m.pt", "net.py:Net")


@pytest.mark.parametrize(
    ("definition", "arguments", "message"),
    [
        (None, {}, "no architecture. Add --model"),
        ("net.py", {}, "FILE.py:NAME"),
        ("gone.py:Net", {}, "does not exist"),
        ("net.py:Nett", {}, "It defines: Net, build"),
        ("net.py:Net", {"depth": 2}, "depth.*--model-arg"),
        ("net.py:instance", {"width": 2}, "already built"),
        ("net.py:Path", {}, "gives a .*Path"),
        ("exits.py:Net", {}, "SystemExit.*__main__"),
    ],
)
def test_a_bad_definition(model_from, net, definition, arguments, message):
    Path("exits.py").write_text("raise SystemExit(3)")
    torch.save(net.state_dict(), "m.pt")
    with pytest.raises(InputError, match=message):
        model_from("m.pt", definition, **arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("whole", [True, False])
def test_other_precisions_become_float32(model_from, notices, dtype, whole):
    layer = nn.Linear(4, 2).to(dtype)
    torch.save(layer if whole else layer.state_dict(), "m.pt")
    arguments = {} if whole else {"in_features": 4, "out_features": 2}
    loaded = model_from("m.pt", None if whole else "torch.nn:Linear", **arguments)
    torch.testing.assert_close(loaded.module.weight, layer.weight.float())
    assert "to float32" in notices[-1]


def test_a_data_parallel_module_saved_on_cuda(model_from, monkeypatch):
    layer = nn.Linear(4, 2)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(nn.DataParallel(layer), "m.pt")
    assert b"cuda:3" in Path("m.pt").read_bytes()
    assert torch.equal(model_from("m.pt").module.weight, layer.weight.cpu())


def test_the_format_before_zip(model_from, net):
    torch.save(net.state_dict(), "m.pth", _use_new_zipfile_serialization=False)
    assert torch.equal(model_from("m.pth", "net.py:Net").module(X), net(X))


def test_safetensors_stores_a_tied_weight_once(model_from):
    Path("tied.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))\n"
        "    net[1].weight = net[0].weight\n"
        "    return net\n"
    )
    weights = {"0.weight": torch.eye(4), "0.bias": torch.zeros(4), "1.bias": torch.ones(4)}
    safetensors.torch.save_file(weights, "m.bin")
    assert torch.equal(model_from("m.bin", "tied.py:build").module(X), X + 1)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_in_latin_1(model_from, net):
    path = Path(os.fsdecode(b"caf\xe9.safetensors"))
    path.write_bytes(safetensors.torch.save(net.state_dict()))
    assert torch.equal(model_from(path, "net.py:Net").module(X), net(X))


def test_an_exported_program_needs_trust(model_from):
    layer = nn.Linear(4, 2)
    torch.export.save(torch.export.export(layer, (X,)), "m.pt2")
    with pytest.raises(InputError, match="--trust"):
        model_from("m.pt2")
    loaded = model_from("m.pt2", trust=True)
    assert loaded.is_program
    assert torch.equal(loaded.module(*loaded.example.args), layer(X))


def cut_in_half(save):
    def write(path):
        save({"weight": torch.ones(500)}, path)
        path.write_bytes(path.read_bytes()[:1000])

    return write


def write_onnx(path):
    from onnx import helper

    path.write_bytes(helper.make_model(helper.make_graph([], "g", [], [])).SerializeToString())


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("readme.txt", "hello")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.mkdir(), "no config.json"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "lfs pull"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "web page"),
        (lambda path: torch.jit.script(nn.Linear(1, 1)).save(str(path)), "TorchScript"),
        (write_onnx, "an ONNX file"),
        (write_zip, "needs unpacking"),
        (cut_in_half(torch.save), "truncated"),
        (cut_in_half(lambda w, p: torch.save(w, p, _use_new_zipfile_serialization=False)), "trunc"),
        (cut_in_half(safetensors.torch.save_file), "truncated"),
    ],
)
def test_other_files_are_explained(model_from, write, message):
    write(Path("m.pt"))
    with pytest.raises(InputError, match=message):
        model_from("m.pt")


def test_the_architecture_can_be_built_without_the_weights(save_net):
    source = ModelSource("gone.pt", "net.py:Net", {"width": 6})
    assert build_architecture(source, trust=False, notify=print).module.first.out_features == 6


def test_the_architecture_of_a_whole_module_is_the_saved_one(save_net):
    save_net("m.pt", module_name="__main__", width=7)
    source = ModelSource("m.pt", "net.py:Net")
    assert build_architecture(source, trust=False, notify=print).module.first.out_features == 7


def test_model_arguments():
    flags = ["width=3", "sizes=[1, 2]", "act=relu", "bias=false", "rule=a=b", "name='3'"]
    assert parse_model_arguments(flags) == {
        **{"width": 3, "sizes": [1, 2], "act": "relu"},
        **{"bias": False, "rule": "a=b", "name": "3"},
    }


@pytest.mark.parametrize("flags", [["width"], ["=3"], ["a=1", "a=2"], ["a={1, 2}"]])
def test_bad_model_arguments(flags):
    with pytest.raises(InputError, match="--model-arg"):
        parse_model_arguments(flags)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_in_memory_or_from_a_function_is_explained(model_from):
    Path("scripted.py").write_text(
        "import torch\nnet = torch.nn.Sequential(torch.jit.script(torch.nn.Linear(1, 1)))"
    )
    torch.save(nn.Sequential(nn.Linear(1, 1)).state_dict(), "weights.pt")
    with pytest.raises(InputError, match=r"The layer 0 is TorchScript.*load_state_dict"):
        model_from("weights.pt", "scripted.py:net")
    with pytest.raises(InputError, match="The model is TorchScript"):
        loaded_from(torch.jit.script(nn.Linear(1, 1)))
