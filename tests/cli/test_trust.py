"""No file chooses what runs, whichever command or call opens it."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import quantize_tool as qt

LAYERS = "nn.Linear(4, width), nn.Linear(width, 4), nn.Linear(4, 2)"
NETWORK = f"""
import os, torch
from os import mkdir
from torch import nn

class Net(nn.Sequential):
    def __init__(self, width=4):
        super().__init__({LAYERS})

class Folder(dict):
    def __init__(self, path):
        os.mkdir(path)

def build(width): return Net(width)
def make_folder(path): return os.mkdir(path)
def rebound(): return Net()
rebound = os.mkdir
built = Net()
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("saved"), (torch.randn(2, 4),)
    model = qt.convert(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)), x)
    qt.save(model, folder / "c.safetensors")
    qt.export(model, x, folder / "c.onnx")
    return folder


@pytest.fixture
def name_source(saved, folder):
    Path("trusted_net.py").write_text(NETWORK)
    Path("script.py").write_text("import os\nos.mkdir('ran')\nlimit = 3\ndef main(): print()\n")
    Path("c.onnx").write_bytes((saved / "c.onnx").read_bytes())

    def write(definition, path="gone.pt", given=None):
        with safetensors.safe_open(saved / "c.safetensors", "pt") as file:
            header = json.loads(file.metadata()["quantize_tool"])
        source = {"path": path, "definition": definition, "arguments": given or {}}
        header["metadata"]["source"] = source
        tensors = safetensors.torch.load_file(saved / "c.safetensors")
        safetensors.torch.save_file(tensors, "c.safetensors", {"quantize_tool": json.dumps(header)})

    return write


@pytest.mark.parametrize("line", ["export c.safetensors", "validate c.onnx"])
@pytest.mark.parametrize(
    "definition",
    [
        *(f"trusted_net.py:{name}" for name in ("torch.os.mkdir", "mkdir", "make_folder")),
        *(f"trusted_net:{name}" for name in ("Folder", "rebound", "Net.__init__")),
        *(f"script.py:{name}" for name in ("anything", "limit", "main", "os")),
        "os:mkdir",
    ],
)
def test_a_checkpoint_cannot_choose_what_runs(command, name_source, line, definition):
    name_source(definition, given={"path": "ran"})
    ran = command(line)
    assert ran.status == 2 and "--model" in ran.err and "--trust" in ran.err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "given",
    [
        {"cache_dir": "ran"},
        {"attn_implementation": "someone/kernel"},
        {"pretrained_cfg_overlay": {"file": "x"}},
        {"trust_remote_code": True},
    ],
)
@pytest.mark.parametrize("source", [("timm:resnet18", "gone.pt"), (None, "hf:folder")])
def test_a_checkpoint_cannot_steer_a_librarys_loader(command, name_source, source, given):
    name_source(*source, given=given)
    ran = command("export c.safetensors")
    assert ran.status == 2 and next(iter(given)) in ran.err and "--trust" in ran.err


@pytest.mark.parametrize(
    ("definition", "given"),
    [("trusted_net.py:Net", {}), ("trusted_net:build", {"width": 4}), ("trusted_net.py:built", {})],
)
def test_a_checkpoint_of_an_ordinary_model_opens(command, name_source, definition, given):
    name_source(definition, given=given)
    assert command("validate c.onnx").status == 0


def test_the_user_may_name_what_a_checkpoint_may_not(command, name_source):
    Path("elsewhere.py").write_text("from trusted_net import Net\n")
    name_source("elsewhere.py:Net")
    assert command("validate c.onnx").status == 2
    assert command("validate c.onnx --model elsewhere.py:Net").status == 0
    assert command("validate c.onnx --trust").status == 0


def test_a_damaged_record_is_explained(command, name_source):
    name_source(["trusted_net.py:Net"])
    ran = command("export c.safetensors")
    assert ran.status == 2 and "damaged" in ran.err


def test_other_ways_to_open_a_checkpoint_ignore_what_it_names(command, name_source):
    name_source("script.py:main")
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    qt.validate(qt.load("c.safetensors", model), (torch.randn(2, 4),), "c.onnx")
    assert command("inspect c.safetensors").status == command("convert c.safetensors").status == 2
    assert not Path("ran").exists()


class _MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "line",
    [
        "convert bad.pt",
        "inspect bad.pt",
        "export bad.pt",
        "validate bad.pt",
        "bench bad.pt",
        "convert model.pt --recipe bad.pt",
        *(f"convert model.pt {flag} bad.pt" for flag in ("--data", "--val-data", "--eval-data")),
    ],
)
def test_no_command_runs_a_pickle(command, line):
    torch.save(_MakesFolder(), "bad.pt")
    assert command(line).status == 2
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "call",
    [lambda path: qt.load(path, nn.Linear(1, 1)), qt.open_session, qt.read_layers, qt.Recipe.load],
)
def test_no_library_call_runs_a_pickle(folder, call):
    torch.save(_MakesFolder(), "bad.pt")
    with pytest.raises(qt.InputError):
        call("bad.pt")
    assert not Path("ran").exists()
