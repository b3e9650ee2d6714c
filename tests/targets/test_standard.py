import copy
import json
import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import quantize_tool as qt
from quantize_tool.api.exporting import export_quietly
from quantize_tool.lowering.ranges import measure_ranges
from quantize_tool.runtime.layer_table import layer_table
from quantize_tool.targets.standard import validation as standard
from quantize_tool.targets.standard.target import TARGET
from quantize_tool.targets.target import Draft
from tests.small_models import convert_on_levels, edited_copy
from tests.targets import networks


def export(build, folder):
    model, x = build()
    before = model(x)
    result = export_quietly(model, (x,), path := folder / "model.onnx", "standard")
    assert torch.equal(model(x), before), "the export changed the model"
    file = onnx.load(path)
    assert not file.functions and {node.domain for node in file.graph.node} == {""}
    return SimpleNamespace(model=model, x=x, path=path, file=file, result=result)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export(networks.integer_images, tmp_path_factory.mktemp("standard"))


@pytest.mark.slow
def test_every_layer_is_the_portable_one():
    for layer in networks.every_layer():
        networks.assert_like_portable(layer, "standard")


@pytest.mark.slow
def test_onnxruntime_runs_every_layer_in_integers_that_cannot_overflow(exported, tmp_path):
    graph = networks.optimised(exported.path, tmp_path)
    networks.assert_images_run_in_integers(graph)
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "QLinearConv":
            assert arrays[node.input[4]].min() > 0


def test_the_file_is_close_to_pytorch_and_says_how_it_differs(exported):
    expected = exported.model(exported.x).detach().numpy()
    found = qt.open_session(exported.path).run(None, {"image": exported.x.numpy()})[0]
    np.testing.assert_allclose(found, expected, atol=0.05 * np.abs(expected).max())
    assert exported.result.largest_difference < 2e-4
    levels, bits, outputs = exported.result.notes
    assert "two scales of 6 layers" in levels and "weights of 2 layers" in bits
    assert "rounds the output of 4 convolution(s)" in outputs
    stated = float(re.search(r"by up to ([\d.]+)%", outputs)[1]) / 100
    assert stated == pytest.approx(
        np.abs(found - expected).max() / np.abs(expected).max(), rel=0.75
    )


def test_the_weights_stay_packed_and_read_back(exported):
    layers = {layer.name: layer for layer in qt.read_layers(exported.path)}
    formats = {layer.encoding for layer in layers.values()}
    assert formats == {"binary", "ternary", "ternary2", "int4", "int8"}
    assert layers["down.0"].packed.shape == (12, 9) and layers["down.0"].has_residual is True
    stored = (numpy_helper.to_array(tensor) for tensor in exported.file.graph.initializer)
    assert max(array.size for array in stored if array.dtype == np.float32) == 16


@pytest.mark.parametrize("build", [networks.coarse_images, networks.sequences])
@pytest.mark.slow
def test_other_networks_pass_validation(build, tmp_path):
    found = export(build, tmp_path)
    assert found.result.largest_difference < 2e-4
    assert found.result.input_shapes[next(iter(found.result.input_shapes))][0] == "batch"


def test_a_checkpoint_without_ranges_gets_none_from_made_up_inputs(tmp_path):
    layers = torch.nn.Conv2d(2, 2, 1), torch.nn.SiLU(), torch.nn.Conv2d(2, 2, 1)
    x, path = torch.randn(5, 2, 3, 3), tmp_path / "m.onnx"
    model = convert_on_levels(torch.nn.Sequential(*layers).eval(), (x,), "twn", activations="int8")
    assert "holds no ranges" in TARGET.export(model, {"input": x}, Draft(path)).notes[-1]
    assert not any("rounds_output" in entry for entry in layer_table(onnx.load(path)))


def change(file, layer, role, edit):
    name = next(entry for entry in layer_table(file) if entry["name"] == layer)["arrays"][role]
    tensor = next(tensor for tensor in file.graph.initializer if tensor.name == name)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(edit(array), array.dtype), name))


@pytest.mark.parametrize(
    ("role", "edit"),
    [
        ("packed", lambda packed: np.roll(packed, 1)),
        ("alphabets", lambda alphabets: alphabets // 2),
        ("step", lambda step: step * 1.05),
        ("bias", lambda bias: bias + 0.1),
        ("input_scale", lambda scale: scale * 1.05),
    ],
)
def test_a_corrupt_array_is_caught_twice(exported, role, edit, tmp_path, monkeypatch):
    path = edited_copy(
        exported.path, tmp_path / "m.onnx", lambda f: change(f, "outer.0", role, edit)
    )
    with pytest.raises(qt.ValidationError, match=r"Layer outer\.0: `\w+` differs"):
        qt.validate(exported.model, (exported.x,), path)
    monkeypatch.setattr(standard, "check_contents", lambda stored, expected, **options: None)
    with pytest.raises(qt.ValidationError, match="differs between onnxruntime and PyTorch"):
        qt.validate(exported.model, (exported.x,), path)


def test_a_fused_kernel_that_goes_wrong_is_caught(exported, monkeypatch):
    open_session = standard._fused_session

    def with_wrong_bias(file, folder):
        change(file := copy.deepcopy(file), "shortcut.0", "bias", lambda bias: bias + 0.05)
        return open_session(file, folder)

    monkeypatch.setattr(standard, "_fused_session", with_wrong_bias)
    with pytest.raises(
        qt.ValidationError, match=r"after layer shortcut\.0 differs .* fused kernels"
    ):
        qt.validate(exported.model, (exported.x,), exported.path)


def test_inputs_beyond_the_measured_ranges_are_reported(exported):
    notes = qt.validate(exported.model, (4 * exported.x,), exported.path).notes
    assert "lies above its measured range" in notes[-1]


@pytest.mark.parametrize(("operand", "factor"), [(1, 0.9), (1, 4), (2, 0.5)])
def test_a_rounding_that_does_not_span_its_range_is_caught(exported, operand, factor, tmp_path):
    def edit(file):
        total = next(node for node in file.graph.node if node.name == "down.0").output[0]
        name = next(node for node in file.graph.node if total in node.input).input[operand]
        tensor = next(tensor for tensor in file.graph.initializer if tensor.name == name)
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(array * factor, array.dtype), name))

    path = edited_copy(exported.path, tmp_path / "m.onnx", edit)
    with pytest.raises(qt.ValidationError, match=r"layer down\.0 over .* its measured range is"):
        qt.validate(exported.model, (exported.x,), path)


@pytest.mark.parametrize("factor", [0.4, 40])
@pytest.mark.slow
def test_a_range_that_was_measured_wrongly_is_caught(exported, factor, tmp_path):
    ranges = measure_ranges(exported.model, [feed := {"image": exported.x}])
    ranges["outer.0"] = tuple(factor * end for end in ranges["outer.0"])
    with pytest.raises(qt.ValidationError, match="a rounding before it has the wrong range"):
        TARGET.export(exported.model, feed, Draft(tmp_path / "m.onnx", ranges=ranges))


def test_pooling_whose_last_window_hangs_over_the_edge(tmp_path):
    pools = nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, ceil_mode=True)
    layers = (step for pool in pools for step in (nn.Conv2d(2, 2, 1), pool))
    model, x = nn.Sequential(*layers, nn.Conv2d(2, 2, 1)).eval(), torch.randn(5, 2, 8, 8)
    export(lambda: (qt.convert(model, (x,), "int8", activations="int8"), x), tmp_path)


def test_a_damaged_table_is_explained(exported, tmp_path):
    def edit(file):
        entry = next(entry for entry in file.metadata_props if entry.key == "quantize_tool_layers")
        entry.value = json.dumps([layer_table(file)[0] | {"arrays": {"packed": "absent"}}])

    path = edited_copy(exported.path, tmp_path / "m.onnx", edit)
    with pytest.raises(qt.ValidationError, match=r"Layer stem\.0 of .* is damaged"):
        qt.validate(exported.model, (exported.x,), path)
