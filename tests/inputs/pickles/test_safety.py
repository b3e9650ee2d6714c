"""A file that is not trusted loads as data and layers, or not at all."""

import argparse
import collections
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from quantize_tool.support.errors import InputError


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def make_folder():
    return Calls(os.makedirs, "ran")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "payload",
    [
        make_folder(),
        Calls(eval, "open('ran', 'w')"),
        Calls(subprocess.call, [sys.executable, "-c", "open('ran', 'w')"]),
        Calls(torch.save, 1, "ran"),
        Calls(functools.partial(os.makedirs), "ran"),
        Calls(getattr, nn.Linear, "__init__"),
        Calls(np.ndarray, (1,), "O"),
        np.array([{}], dtype=object),
    ],
)
def test_a_file_that_would_call_a_function_is_refused(model_from, payload, zipped):
    saved = {"state_dict": {"weight": torch.ones(1)}, "extra": payload}
    torch.save(saved, "m.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=r"refused.*--trust"):
        model_from("m.pt")
    assert not Path("ran").exists()


def test_trust_runs_it(model_from):
    torch.save({"model": nn.Linear(1, 1), "extra": make_folder()}, "m.pt")
    assert isinstance(model_from("m.pt", trust=True).module, nn.Linear)
    assert Path("ran").exists()


def test_data_files_get_the_same_care(data_from):
    torch.save({"x": torch.ones(2, 2), "extra": make_folder()}, "d.pt")
    with pytest.raises(InputError, match="refused"):
        data_from("d.pt")
    assert not Path("ran").exists()


def test_a_refused_file_imports_nothing(model_from, save_net):
    save_net("m.pt", beside=make_folder())
    with pytest.raises(InputError, match="makedirs"):
        model_from("m.pt")
    assert not Path("imported").exists()


def test_a_file_cannot_start_a_script_that_lacks_the_class(model_from, save_net):
    save_net("m.pt", module_name="script")
    Path("script.py").write_text("open('ran', 'w')")
    with pytest.raises(InputError, match=r"--model FILE\.py:Net"):
        model_from("m.pt")
    assert not Path("ran").exists()


def test_a_local_class_must_be_a_module(model_from, save_net):
    save_net("m.pt")
    Path("net.py").write_text("class Net(Exception):\n    pass")
    with pytest.raises(InputError, match=r"not an nn\.Module"):
        model_from("m.pt")


@pytest.mark.parametrize("route", ["direct", "through torch's rebuild function", "as forward"])
def test_the_constructor_of_a_model_class_is_out_of_reach(model_from, route):
    """DataParallel stands for any allowed class that is not a plain layer."""
    layer = nn.Linear(1, 1)
    if route == "direct":
        layer.extra = Calls(nn.DataParallel, nn.ReLU())
    elif route == "as forward":
        layer.forward = nn.DataParallel
    else:
        rebuild = torch._tensor._rebuild_from_type_v2
        layer.extra = Calls(rebuild, nn.DataParallel, nn.DataParallel, (nn.ReLU(),), {})
    torch.save(layer, "m.pt")
    with pytest.raises(InputError, match=r"could call .*DataParallel"):
        model_from("m.pt")


def test_a_graph_module_is_source_code(model_from):
    torch.save(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(1, 1))), "m.pt")
    with pytest.raises(InputError, match="--trust"):
        model_from("m.pt")


def test_a_layer_name_cannot_break_out_of_generated_code(model_from):
    torch.save(nn.ModuleDict({'a")#': nn.Linear(1, 1)}), "m.pt")
    with pytest.raises(InputError, match="could run as code"):
        model_from("m.pt")


def test_a_newer_pickle_protocol_needs_trust(model_from):
    torch.save(nn.Linear(1, 1), "m.pt", pickle_protocol=pickle.HIGHEST_PROTOCOL)
    with pytest.raises(InputError, match=r"protocol.*--trust"):
        model_from("m.pt")
    assert isinstance(model_from("m.pt", trust=True).module, nn.Linear)


def test_plain_data_arrives_intact_and_the_allowance_ends_with_the_load(model_from):
    layer = nn.Linear(1, 1)
    layer.notes = argparse.Namespace(
        best=np.float32(0.5),
        history=np.arange(6, dtype=">i4").reshape(2, 3).T,
        names=np.array(["cat", "dog"]),
        counts=collections.defaultdict(list, {"jack-o'-lantern": 1}),
        folder=Path("runs"),
        activation=torch.tanh,
    )
    torch.save(layer, "m.pt")
    before = set(torch.serialization.get_safe_globals())
    notes = model_from("m.pt").module.notes
    assert notes.best == 0.5 and notes.history.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert notes.names.tolist() == ["cat", "dog"] and notes.counts == {"jack-o'-lantern": 1}
    assert str(notes.folder) == "runs" and notes.activation is torch.tanh
    assert set(torch.serialization.get_safe_globals()) == before


def tiny_vision_transformer():
    model = pytest.importorskip("torchvision").models.VisionTransformer(8, 4, 1, 2, 8, 8)
    nn.init.normal_(model.heads.head.weight)
    return model


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(4, 2, 8), (3, 2, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"), (3, 2, 4)),
        (lambda: nn.utils.weight_norm(nn.Linear(4, 2)), (2, 4)),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 2)), (2, 4)),
        (tiny_vision_transformer, (2, 3, 8, 8)),
        (lambda: pytest.importorskip("timm").create_model("test_convnext"), (1, 3, 32, 32)),
    ],
)
def test_library_modules_need_no_trust(model_from, build, shape):
    model, x = build().eval(), torch.randn(shape)
    torch.save(model, "m.pt")
    torch.testing.assert_close(model_from("m.pt").module(x), model(x))
