"""One arithmetic: PyTorch, both targets and the kernel library give the same numbers."""

import collections
import copy
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.api.exporting import export_quietly
from quantize_tool.runtime.reader import variant_of
from quantize_tool.runtime.session import create_session
from quantize_tool.validation import checks
from tests.conversion_checks import Net
from tests.small_models import edited_copy, images, seeded
from tests.targets import networks


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    widths = {"inner": "ternary2", "outer": "int4", "down": "binary", "left": "int8"}
    model = networks.converted(networks.Images, x := images(5, 12), "twn", "int8", **widths)
    paths = {t: tmp_path_factory.mktemp(t) / "model.onnx" for t in ("portable", "standard")}
    for target, path in paths.items():
        result = export_quietly(model, (x,), path, target)
        assert result.largest_difference < 2e-4 and not result.notes
    return SimpleNamespace(model=model, x=x, **paths)


def results(files, x):
    sessions = create_session(files.portable), qt.open_session(files.portable)
    for session in (*sessions, create_session(files.standard)):
        yield session.run(None, {"image": x.numpy()})[0]


def test_only_bytes_pass_between_the_convolutions(files):
    assert [variant_of(node) for node in onnx.load(files.portable).graph.node][:13] == [
        "Quantize_bytes",
        "Conv2d_int8_bytes_relu_pool_bytes",
        "Conv2d_ternary2_bytes_relu_bytes",
        "Conv2d_int4_bytes_relu_add_bytes",
        "Conv2d_ternary_bytes_none_bytes",
        "Conv2d_binary_bytes_relu_add_bytes",
        *["Conv2d_ternary_bytes_relu6_bytes"] * 2,
        "Conv2d_int8_bytes_relu_bytes",
        "Conv2d_ternary_bytes_relu_bytes",
        "Concat",
        "Conv2d_ternary_bytes_silu_bytes",
        "Dequantize_bytes",
    ]


@pytest.mark.parametrize("target", ["portable", "standard"])
def test_onnxruntime_runs_every_layer_in_integers_that_cannot_overflow(files, target, tmp_path):
    graph = networks.optimised(getattr(files, target), tmp_path)
    networks.assert_images_run_in_integers(graph)


def test_onnxruntime_fuses_a_silu_between_bytes(files, tmp_path):
    kinds = {node.op_type for node in networks.optimised(files.portable, tmp_path).node}
    assert "QuickGelu" in kinds and "Sigmoid" not in kinds


@pytest.mark.parametrize("gain", [1, 5, 1e6])
def test_all_give_the_same_also_beyond_the_calibrated_range(files, gain):
    x = gain * images(64, 12)
    expected = files.model(x).detach().numpy()
    for found in results(files, x):
        is_same = np.isclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max()).all(1)
        assert is_same.mean() > 0.9  # A Linear's rounding may still flip.


def test_a_row_with_a_nan_gives_nan(files):
    x = files.x.clone()
    x[1, 0, 0, 0] = torch.nan
    for found in (files.model(x).detach().numpy(), *results(files, x)):
        assert np.isnan(found).all(1).tolist() == [False, True, False, False, False]


def test_a_model_that_has_trained_on_still_validates(files, tmp_path):
    model = copy.deepcopy(files.model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1 + 0.05 * torch.randn_like(parameter)
    path = tmp_path / "m.onnx"
    assert qt.export(model, (files.x,), path).largest_difference < 2e-4
    found = create_session(path).run(None, {"image": files.x.numpy()})[0]
    np.testing.assert_allclose(found, model(files.x).detach(), atol=0.03 * np.abs(found).max())


@pytest.mark.parametrize("name", ["sum_scale", "residual_scale"])
def test_validation_catches_a_wrong_rounding_inside_a_node(files, name, tmp_path, monkeypatch):
    def edit(file):
        (node,) = (node for node in file.graph.node if node.name == "outer.0")
        next(a for a in node.attribute if a.name == name).f *= 1.1

    monkeypatch.setattr(checks, "check_contents", lambda stored, expected: None)
    with pytest.raises(qt.ValidationError, match=r"The input of layer down\.0 differs"):
        qt.validate(files.model, (files.x,), edited_copy(files.portable, tmp_path / "m.onnx", edit))


@pytest.mark.parametrize("target", ["portable", "standard", "ort"])
@pytest.mark.slow
def test_a_float_layer_between_two_roundings_keeps_its_weights(target, tmp_path):
    def forward(m, x):
        x = m.stem(x)
        return m.head(m.after(m.exact(x)).mean((2, 3)) + m.beside(x).mean((2, 3)))

    def build():
        layers = {name: nn.Conv2d(4, 4, 1) for name in ("exact", "after", "beside")}
        return Net(forward, stem=nn.Conv2d(2, 4, 1), head=nn.Linear(4, 2), **layers)

    model = qt.convert(seeded(build), (images(),), "twn", activations="int8", keep=["exact=float"])
    export_quietly(model, (images(),), path := tmp_path / "m.onnx", target)
    counts = collections.Counter(node.op_type for node in networks.optimised(path, tmp_path).node)
    assert (counts["QLinearConv"], counts["Conv"]) == (3, 1)


@pytest.mark.slow
def test_one_dimensional_convolutions_run_in_integers_too(tmp_path):
    layers = nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3), nn.GELU(), nn.Conv1d(8, 2, 1)
    x, recipe = torch.randn(5, 4, 9), qt.Recipe("twn", layers={"*": {"activations": "int8"}})
    model = qt.convert(nn.Sequential(*layers).eval(), (x,), recipe=recipe)
    qt.export(model, (x,), path := tmp_path / "m.onnx")
    assert [n.op_type for n in networks.optimised(path, tmp_path).node].count("QLinearConv") == 2


@pytest.mark.parametrize(("name", "target"), [("net.c", "c"), ("net.onnx", "qonnx")])
@pytest.mark.slow
def test_targets_with_exact_sums_say_so(files, name, target, tmp_path):
    result = export_quietly(files.model, (files.x,), tmp_path / name, target)
    assert "does not round the convolutions' sums" in result.notes[0]


@pytest.mark.slow
def test_pooling_after_a_rounding(tmp_path):
    def forward(m, x):
        x = m.stem(x).relu()
        x = m.join(torch.cat([x, nn.functional.max_pool2d(x, 3, 1, 1)], 1)).relu()
        return m.head(nn.functional.max_pool2d(x, 2).flatten(1))

    def build():
        layers = {"stem": nn.Conv2d(2, 4, 1), "join": nn.Conv2d(8, 4, 1)}
        return Net(forward, head=nn.Linear(36, 2), **layers)

    model = qt.convert(seeded(build), (images(),), "twn", activations="int8")
    assert (
        export_quietly(model, (images(),), tmp_path / "m.onnx", "portable").largest_difference
        < 2e-4
    )
