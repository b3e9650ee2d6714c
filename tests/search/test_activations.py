import math

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.capture.capture import capture
from quantize_tool.fitting.rounding_costs import RoundingCosts
from quantize_tool.graph.model import float_view
from quantize_tool.search.activations import best_choice
from quantize_tool.search.layer_time import float_time, time_saved
from quantize_tool.support.listener import Listener
from tests.conversion_checks import Net
from tests.small_models import seeded

SAVED = {"deep": {"int8": 40, "int6": 46}, "wide": {"int8": 30}, "small": {"int8": 2}}


@pytest.mark.parametrize(
    ("deep", "wide", "small", "expected"),
    [
        ((0.01, 0.02), 0.01, 0.01, {"deep": "int6", "wide": "int8", "small": "int8"}),
        ((0.01, 0.9), 0.01, 0.01, {"deep": "int8", "wide": "int8", "small": "int8"}),
        ((0.01, 0.02), 0.3, 0.3, {"deep": "int6", "wide": "int8"}),
        ((0.01, 0.02), math.inf, 0.01, {"deep": "int6", "small": "int8"}),
        ((5, 9), 5, 5, {}),
    ],
)
def test_a_layer_is_rounded_if_that_saves_more_than_it_costs(deep, wide, small, expected):
    errors = {"deep": dict(zip(("int8", "int6"), deep, strict=True))}
    errors |= {"wide": {"int8": wide}, "small": {"int8": small}}
    found = best_choice(SAVED, errors, 100, 1)
    assert found.by_layer == expected
    assert set(found.spared) == SAVED.keys() - expected.keys()


def with_an_outlier(m, x):
    """The input of `hurt` has a channel that dwarfs the others, and that it ignores."""
    x = m.middle(m.stem(x).relu()).relu()
    return m.head(m.hurt(torch.cat([x[:, 1:], 300 * x[:, :1]], 1)).relu().mean((2, 3)))


def build():
    layers = {name: nn.Conv2d(64, 64, 3, padding=1) for name in ("middle", "hurt")}
    layers["hurt"].weight.data[:, -1] = 0
    return Net(with_an_outlier, stem=nn.Conv2d(3, 64, 3), head=nn.Linear(64, 4), **layers)


def run(tmp_path, **options):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(64, 3, 12, 12, generator=generator) + torch.randn(64, 3, 1, 1)
    options = {"task": "regression", "epochs": 0, "listener": Listener()} | options
    result = qt.quantize(seeded(build), rows, output=tmp_path / "m.onnx", **options)
    return result, {layer.name: layer.activations for layer in result.summary.layers}


def test_a_size_rounds_all_but_what_8_bits_ruin_and_says_what_it_cost(tmp_path):
    result, found = run(tmp_path, max_size="75kB")
    assert found["middle"] != "float" and found["stem"] == "int8"
    assert found["hurt"] == found["head"] == "float"
    (note,) = (note for note in result.notes if note.startswith("The activations"))
    assert "such as hurt" in note and result.quantized_bytes <= 75_000
    assert qt.Recipe.load(result.files["recipe"]).layers["stem"]["activations"] == "int8"


@pytest.mark.slow
@pytest.mark.parametrize("goal", [{"max_size": "75kB"}, {"max_drop": 1.0}], ids=str)
def test_a_prediction_that_the_rows_refute_is_not_followed(tmp_path, monkeypatch, goal):
    def blind(self, layers, six_bits):
        return {name: {"int8": 0.0, "int6": 0.0} for name in layers}

    monkeypatch.setattr(RoundingCosts, "predict", blind)
    assert run(tmp_path, **goal)[1]["hurt"] == "float"


@pytest.mark.parametrize(
    ("options", "rounded"),
    [
        ({"max_size": "75kB", "activations": "float"}, []),
        ({"max_size": "100kB", "keep": "middle"}, ["stem"]),
        ({"max_drop": 1.0}, ["stem", "middle"]),
        ({"scheme": "twn"}, []),
        ({"scheme": "twn", "activations": "auto"}, ["stem", "middle"]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_what_the_user_chose_binds(tmp_path, options, rounded):
    found = run(tmp_path, **options)[1]
    assert {name for name, kind in found.items() if kind != "float"} - {"hurt"} == set(rounded)


def test_the_time_rule_takes_chains_whole_and_leaves_small_or_lone_layers():
    def forward(m, x):
        x = m.project(m.depthwise(m.expand(x).relu()).relu())
        x = m.lone(x * m.gate(x.mean((2, 3), keepdim=True)).sigmoid()).tanh()
        return torch.einsum("bi,oi->bo", x.mean((2, 3)), m.head.weight)

    layers = {"expand": nn.Conv2d(64, 256, 3), "project": nn.Conv2d(256, 64, 1)}
    layers |= {"depthwise": nn.Conv2d(256, 256, 3, groups=256), "gate": nn.Conv2d(64, 64, 1)}
    layers |= {"lone": nn.Conv2d(64, 64, 7, groups=64), "head": nn.Linear(64, 2)}
    reference = float_view(*capture(Net(forward, **layers).eval(), (torch.randn(2, 64, 12, 12),)))
    saved = time_saved(reference, ("int8", "int6"))
    assert {name: list(kinds) for name, kinds in saved.items()} == {
        "expand": ["int8", "int6"],
        "depthwise": ["int8"],
        "project": ["int8"],
    }
    assert sum(max(kinds.values()) for kinds in saved.values()) < float_time(reference)


def test_narrow_layers_with_curved_activations_are_rounded_only_where_others_pay_for_it():
    def rounded(activation, *others):
        layers = (x for _ in range(6) for x in (nn.Conv2d(32, 32, 1), activation()))
        model = nn.Sequential(*layers, nn.Tanh(), *others).eval()
        return len(time_saved(float_view(*capture(model, (torch.randn(2, 32, 64, 64),))), ["int8"]))

    assert (rounded(nn.ReLU), rounded(nn.SiLU)) == (6, 0)
    assert rounded(nn.SiLU, nn.Conv2d(32, 256, 3)) == 7


@pytest.mark.parametrize(("width", "is_rounded"), [(64, False), (256, True)])
def test_many_short_rows_stay_in_float(width, is_rounded):
    model = nn.Sequential(nn.Linear(width, 2 * width)).eval()
    reference = float_view(*capture(model, (torch.randn(2, 1024, width),)))
    assert bool(time_saved(reference, ["int8"])) == is_rounded


def test_auto_needs_a_fit(tmp_path):
    with pytest.raises(qt.InputError, match="never runs it"):
        run(tmp_path, activations="auto", plain_rounding=True)
    with pytest.raises(qt.InputError, match="only for a whole run"):
        qt.convert(build(), (torch.randn(2, 3, 5, 5),), activations="auto")
