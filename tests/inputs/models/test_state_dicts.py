from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from quantize_tool.inputs import ModelSource, load_model, options_for
from quantize_tool.support.errors import InputError

SIZES = {"in_features": 4, "out_features": 2}
LATEST, AVERAGED = nn.Linear(**SIZES), nn.Linear(**SIZES)
BOTH = nn.ModuleDict({"online": LATEST, "ema": AVERAGED})


def chosen(key):
    source = ModelSource("m.pt", "torch.nn:Linear", SIZES, key)
    return load_model(source, trust=False, notify=print).module


@pytest.mark.parametrize(
    ("saved", "key"),
    [
        (
            {"state_dict": LATEST.state_dict(), "state_dict_ema": AVERAGED.state_dict()},
            "state_dict_ema",
        ),
        ({"model": LATEST.state_dict(), "ema": {"module": AVERAGED.state_dict(), "n": 3}}, "ema"),
        ({"state_dict": BOTH.state_dict()}, "ema"),
        ({"state_dict": BOTH.state_dict()}, "state_dict.ema"),
        (AveragedModel(AVERAGED).state_dict(), None),
    ],
)
def test_averaged_weights(saved, key):
    torch.save(saved, "m.pt")
    assert torch.equal(chosen(key).weight, AVERAGED.weight)


def test_a_key_that_is_missing_or_needed():
    torch.save(BOTH.state_dict(), "m.pt")
    with pytest.raises(InputError, match="Choose one with --weights-key"):
        chosen(None)
    with pytest.raises(InputError, match="one of: online, ema"):
        chosen("teacher")


@pytest.mark.parametrize("prefix", ["", "module."])
def test_pruning_masks_are_applied(model_from, prefix):
    layer = prune.l1_unstructured(nn.Linear(**SIZES, bias=False), "weight", 0.5)
    torch.save(layer.state_dict(prefix=prefix), "m.pt")
    weight = model_from("m.pt", "torch.nn:Linear", **SIZES, bias=False).module.weight
    assert torch.equal(weight, layer.weight) and (weight == 0).sum() == 4


def test_a_model_that_prunes_itself_keeps_its_masks(model_from):
    Path("pruned.py").write_text(
        "from torch import nn\nfrom torch.nn.utils import prune\n"
        "def build():\n    return prune.identity(nn.Linear(4, 2), 'weight')\n"
    )
    layer = prune.l1_unstructured(nn.Linear(**SIZES), "weight", 0.5)
    torch.save(layer.state_dict(), "m.pt")
    assert torch.equal(model_from("m.pt", "pruned.py:build").module.weight_mask, layer.weight_mask)


def test_lazy_layers_take_their_sizes_from_the_weights(model_from):
    layer = nn.Conv1d(3, 2, 1).half()
    torch.save(layer.state_dict(), "m.pt")
    loaded = model_from("m.pt", "torch.nn:LazyConv1d", out_channels=2, kernel_size=1)
    assert options_for(loaded).channels == 3
    assert torch.equal(loaded.module.weight, layer.weight.float())


def test_batch_norm_from_before_it_counted_batches(model_from):
    weights = {key: value + 1 for key, value in nn.BatchNorm1d(2).state_dict().items()}
    del weights["num_batches_tracked"]
    torch.save(weights, "m.pt")
    loaded = model_from("m.pt", "torch.nn:BatchNorm1d", num_features=2)
    assert loaded.module.running_var.tolist() == [2, 2]
