import pytest

from quantize_tool.inputs.source_text import defines_model, defines_subclass

SOURCE = """
import os, subprocess, torch
import torch.nn as layers
from os import mkdir
from pathlib import Path
from torchvision import models
from blocks import Block, shell
from package import Deep

class Net(layers.Module): ...
class Plain: ...
KINDS = {"net": Net}
built = Net().eval()

alias = os.mkdir
count = 3

def direct(): return Net()
def sequential(): return torch.nn.Sequential()
def imported(): return Block()
def relative(): return Deep()
def by_kind(kind): return KINDS[kind]()
def fine_tuned():
    model = models.resnet18()
    model.fc = layers.Linear(512, 2)
    return model.eval()

def run(command): return subprocess.run(command, shell=True)
def indirect(command): return shell(command)
def load(path): return torch.load(path, weights_only=False)
def folder(path): return Path(path).mkdir()
def main(): Net()
def circular(): return circular()
def outer():
    class Inner(Net): ...
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "blocks.py").write_text(
        "import os\nfrom torch.nn import *\nclass Block(Module): ...\n"
        "def shell(line): return os.system(line)\n"
    )
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("from .deep import Deep\n")
    (tmp_path / "package/deep.py").write_text("from torch import nn\nclass Deep(nn.Module): ...\n")
    (tmp_path / "net.py").write_text(SOURCE)
    return tmp_path / "net.py"


@pytest.mark.parametrize(
    "name", ["built", "direct", "sequential", "imported", "relative", "by_kind", "fine_tuned"]
)
def test_what_is_built_from_layers_is_a_model(file, name):
    assert defines_model(file, name)


@pytest.mark.parametrize(
    "name",
    "run indirect load folder main circular alias count mkdir Block torch.os.mkdir Plain".split(),  # noqa: SIM905
)
def test_nothing_else_is_a_model(file, name):
    assert not defines_model(file, name)
    assert not defines_subclass(file, name)


def test_only_a_class_of_the_module_itself_counts(file):
    assert defines_subclass(file, "Net")
    assert not defines_subclass(file, "Inner")
