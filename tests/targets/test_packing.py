"""Coded layers in each target, and the same weights in either packing."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.api.exporting import export_quietly
from quantize_tool.formats.layers import KERNEL_DOMAIN
from quantize_tool.runtime.layer_table import layer_table
from quantize_tool.runtime.reader import layer_nodes, load_onnx, read_metadata
from quantize_tool.support.errors import InputError, ValidationError
from quantize_tool.targets.registry import find_target
from quantize_tool.targets.standard import streams
from tests.coded_samples import coarsened
from tests.fixtures.network import Flow
from tests.small_models import ConvNet, change_array, convert_on_levels, edited_copy, images, seeded
from tests.targets import networks


def coded(network, example, activations=None, convert=qt.convert):
    model = convert(
        seeded(network), (example,), "coded", activations=activations, quantize_all=True
    )
    return coarsened(model)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model, path = coded(ConvNet, images()), tmp_path_factory.mktemp("coded") / "model.onnx"
    export_quietly(model, (images(),), path, "portable")
    return model, path


def assert_same_weights(path, other):
    for layer, twin in zip(qt.read_layers(path), qt.read_layers(other), strict=True):
        np.testing.assert_array_equal(layer.codes, twin.codes)
        np.testing.assert_allclose(layer.negative_scale, twin.negative_scale, rtol=1e-5)


def test_fixed_packing_has_the_same_weights_at_the_narrowest_width(small, tmp_path):
    model, path = small
    qt.export(model, (images(),), fixed := tmp_path / "fixed.onnx", packing="fixed")
    assert [layer.encoding for layer in qt.read_layers(path)] == ["coded"] * 4
    assert [layer.encoding for layer in qt.read_layers(fixed)] == ["int8", "int8", "int4", "int4"]
    assert [read_metadata(load_onnx(x))["format_version"] for x in (path, fixed)] == [3, 2]
    assert_same_weights(path, fixed)
    qt.validate(model, (images(),), fixed)


@pytest.mark.parametrize("target", ["portable", "standard"])
@pytest.mark.slow
def test_coded_packing_of_other_schemes(target, tmp_path):
    model, ids = networks.sequences()
    export_quietly(model, (ids,), path := tmp_path / "coded.onnx", target, "coded")
    layers = qt.read_layers(path)
    assert {layer.encoding for layer in layers} == {"coded"}
    assert {layer.kind for layer in layers} == {"Embedding", "Linear", "Conv1d", "Weight"}
    assert any(layer.weight.has_two_scales for layer in layers)


def test_the_library_takes_coded_layers_on_levels_and_merged_ones(tmp_path):
    x = images(2, 4)
    found = qt.export(coded(Flow, x, "int8"), (x,), path := tmp_path / "model.onnx")
    nodes = layer_nodes(load_onnx(path))
    assert found.kernels_checked and {node.domain for node in nodes} == {KERNEL_DOMAIN}
    assert "query+key+value" in {node.name for node in nodes}
    assert all("V3_" in node.op_type for node in nodes)


@pytest.mark.slow
def test_standard_shares_a_stream_and_halves_only_rows_that_could_overflow(tmp_path):
    model, path = (
        coded(networks.Images, x := images(5, 12), "int8", convert_on_levels),
        tmp_path / "model.onnx",
    )
    assert any("7 bits" in note for note in export_quietly(model, (x,), path, "standard").notes)
    assert len({entry["arrays"]["packed"] for entry in layer_table(load_onnx(path))}) == 1
    inner = next(layer for layer in qt.read_layers(path) if layer.name == "inner.0")
    own = model.quantization.weight_quantizer("inner.0").codes(
        model.get_parameter("inner.0.weight").flatten(1)
    )
    np.testing.assert_array_equal(inner.codes.reshape(8, -1)[:-1], own[:-1])
    assert (np.abs(inner.codes).max(), own.abs().max()) == (50, 100)


def test_standard_keeps_unlike_layers_in_streams_of_their_own(small, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_MOST_ADDED_BITS", 60)
    export_quietly(small[0], (images(),), path := tmp_path / "model.onnx", "standard")
    assert len({entry["arrays"]["packed"] for entry in layer_table(load_onnx(path))}) in (2, 3)
    assert_same_weights(path, small[1])


@pytest.mark.parametrize("target", ["ort", "qonnx", "c"])
def test_other_targets_take_fixed_packing_and_say_so(target, small, tmp_path):
    path = tmp_path / f"model{find_target(target).suffix}"
    notes = export_quietly(small[0], (images(),), path, target).notes
    assert f"The {target} target cannot hold entropy-coded weights" in notes[0]
    if target != "c" or shutil.which("cc"):
        qt.validate(small[0], (images(),), path)
    with pytest.raises(InputError, match=r"cannot write packing='coded'\. Use packing='fixed'"):
        qt.export(small[0], (images(),), path, target=target, packing="coded")


@pytest.mark.parametrize(
    "damage", [lambda stream: stream[:-1], lambda stream: np.r_[stream[:4] | 127, stream[4:]]]
)
def test_a_damaged_stream_is_an_error(damage, small, tmp_path):
    model, path = small
    path = edited_copy(
        path, tmp_path / "damaged.onnx", lambda file: change_array(file, "middle", "packed", damage)
    )
    with pytest.raises(InputError, match=r"Layer middle of .* is damaged .*the coded stream"):
        qt.read_layers(path)
    with pytest.raises(ValidationError, match="the coded stream"):
        qt.validate(model, (images(),), path)


@pytest.mark.parametrize("target", ["portable", "standard"])
def test_floats_that_16_bits_hold_are_stored_in_them(target, tmp_path):
    network = seeded(lambda: nn.Sequential(nn.Linear(8, 40), nn.LayerNorm(40), nn.Linear(40, 30)))
    network[0].bias.data = network[0].bias.half().float()
    network[1].weight.data, network[1].bias.data = torch.rand(40).half().float(), torch.rand(40)
    model = coded(lambda: network, x := torch.randn(5, 8))
    model.quantization.weight_quantizer("2").log_scale.data[0] += 1e-4
    qt.export(model, (x,), path := tmp_path / "model.onnx", target=target)
    stored = [t for t in onnx.load(path).graph.initializer if list(t.dims) in ([40], [30])]
    types = [(t.dims[0], onnx.TensorProto.DataType.Name(t.data_type)) for t in stored]
    floats = sorted(kind for kind in types if "FLOAT" in kind[1])
    assert floats == [(30, "FLOAT")] * 2 + [(40, "FLOAT")] + [(40, "FLOAT16")] * 3


@pytest.mark.slow
def test_standard_holds_small_codes_on_bytes_at_a_wide_width(tmp_path):
    model, path = coded(networks.Images, x := images(5, 12), "int8"), tmp_path / "model.onnx"
    peaks = model.get_parameter("outer.0.weight").detach().flatten(1).abs().amax(1, keepdim=True)
    model.quantization.weight_quantizer("outer.0").set_step(peaks / 9)
    export_quietly(model, (x,), path, "standard", "fixed")
    layers = [layer for layer in qt.read_layers(path) if layer.factors]
    assert any(max(layer.factors) * layer.weight.codec.top > 127 for layer in layers)
