"""Whole runs of the fit for bits."""

from pathlib import Path

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.fitting.curvature import GradientPass
from quantize_tool.search.sizing import SizeSearch
from tests.conversion_checks import Net
from tests.trained_models import same_state


@pytest.fixture
def convert(tmp_path, monkeypatch):
    def forward(m, x):
        return m.last(m.norm(m.middle(m.first(x).relu() + m.positions)).tanh().mean(1))

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    layers = {"first": nn.Linear(24, 256), "middle": nn.Linear(256, 192), "last": nn.Linear(192, 9)}
    model = Net(
        forward, positions=nn.Parameter(torch.randn(20, 256)), norm=nn.LayerNorm(192), **layers
    )
    x = torch.randn(256, 20, 24)
    return lambda **options: qt.quantize(model, x, epochs=0, task="regression", **options)


def schemes(result):
    return {layer.name: layer.scheme for layer in result.summary.layers}


def test_the_file_fills_its_size_with_a_table_coded_too_and_a_kept_layer_at_its_width(convert):
    result = convert(max_size=40_000, keep="last=int4", packing="coded", output="m.onnx")
    assert 39_500 <= Path("m.onnx").stat().st_size <= 40_000
    coded = dict.fromkeys(["first", "middle", "positions"], "coded")
    assert schemes(result) == coded | {"last": "int4"}
    assert result.verdict == "close" and sum(result.error_shares.values()) == pytest.approx(1)


@pytest.mark.slow
def test_it_beats_fixed_widths_and_its_recipe_gives_the_same_weights(convert):
    coded = convert(max_size=45_000, output="coded.onnx")
    fixed = convert(max_size=45_000, packing="fixed", output="fixed.onnx")
    assert "coded" not in schemes(fixed).values() and fixed.quantized_bytes <= 45_000
    assert 100 - coded.quality.quantized < (100 - fixed.quality.quantized) / 2
    again = convert(recipe=coded.files["recipe"], output="again.onnx")
    assert same_state(again.model.state_dict(), coded.model.state_dict())


@pytest.mark.slow
def test_a_pattern_keeps_a_table_out(convert):
    assert schemes(convert(max_size=60_000, keep="posit*=float"))["positions"] == "float"


@pytest.mark.slow
def test_a_resumed_run_does_not_measure_again_and_ends_like_an_unbroken_one(convert, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    convert(max_size=40_000, output="unbroken.onnx")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SizeSearch, "choose", stop)
        convert(max_size=40_000, output="m.onnx")
    monkeypatch.setattr(GradientPass, "measure", lambda *_: pytest.fail("measured again"))
    convert(max_size=40_000, output="m.onnx", resume=True)
    assert Path("m.onnx").read_bytes() == Path("unbroken.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"target": "standard"}, {"activations": "int8"}])
def test_other_files_fill_their_size_too(convert, options):
    result = convert(max_size=50_000, **options)
    assert 48_500 <= result.quantized_bytes <= 50_000 and set(schemes(result).values()) == {"coded"}


@pytest.mark.slow
def test_a_size_beyond_eight_bits_gives_eight_bits(convert):
    result = convert(max_size="1MB")
    assert 55_000 < result.quantized_bytes < 90_000 and result.quality.quantized > 99.9
    assert not any("come closer" in note for note in result.notes)


@pytest.mark.slow
def test_a_size_with_every_layer_kept_is_only_checked(convert):
    assert set(schemes(convert(max_size="1MB", keep="*=int4")).values()) == {"int4", "float"}


@pytest.mark.slow
def test_a_deep_model_is_not_judged_by_its_coarsest_file(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(135)))
    for layer in model:
        layer.weight.data = torch.eye(8) + 0.01 * layer.weight.data
    options = {"max_size": "1MB", "epochs": 0, "task": "regression", "output": tmp_path / "m.onnx"}
    assert qt.quantize(model, torch.randn(128, 8), **options).quality.quantized > 90
