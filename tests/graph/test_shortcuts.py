import copy
import pickle

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.formats.archives import read_json_header, write_tensors
from quantize_tool.runtime.reader import variant_of
from quantize_tool.runtime.session import create_session
from tests.conversion_checks import Net
from tests.small_models import convert_on_levels, edited_copy, images


def blocks(m, x):
    """One shortcut is never negative, and the other has both signs."""
    x = m.stem(x).relu()
    y = m.norm(m.b(m.a(x).relu()))
    y += x
    return m.d(m.c(y).relu()) + y


def network(forward):
    torch.manual_seed(0)
    layers = {name: nn.Conv2d(32, 32, 3, padding=1) for name in "abcd"}
    return Net(forward, stem=nn.Conv2d(2, 32, 1), norm=nn.BatchNorm2d(32), **layers).eval()


def converted(forward=blocks, activations="int8"):
    return convert_on_levels(
        network(forward), (images(),), "twn", activations=activations, quantize_all=True
    )


def one_block(m, x):
    x = m.stem(x)
    return x + m.b(m.a(x))


def test_a_shortcut_carries_the_levels_of_the_blocks_input():
    model = converted(one_block)
    with torch.no_grad():
        model.get_parameter("b.bias").zero_()
        model.quantization.weight_quantizer("b").log_scale.fill_(-40)
    for training in (False, True):
        levels = model.train(training)(images()) / model.quantization.input_quantizer("a").scale
        torch.testing.assert_close(levels, levels.round(), atol=1e-3, rtol=0)
        assert len(levels.round().unique()) > 100
    levels.sum().backward()
    assert model.get_parameter("stem.bias").grad.abs().min() > 1


def gated(m, x):
    x = m.stem(x)
    return x + m.b(m.a(x)) * m.c(x).sigmoid()


def overwritten(m, x):
    x = m.stem(x)
    x += m.b(m.a(x))
    return x


def single(m, x):
    x = m.stem(x)
    return x + m.a(x)


@pytest.mark.parametrize(
    ("forward", "activations"),
    [
        (gated, "int8"),
        (overwritten, "int8"),
        (single, "int8"),
        (blocks, "int6"),
        (blocks, "binary"),
    ],
)
def test_other_shortcuts_stay_in_float(forward, activations):
    assert not converted(forward, activations).quantization.eval_graph.shortcuts


def test_training_rounds_the_same_shortcuts_under_stochastic_depth():
    def dropped(m, x):
        x = m.stem(x)
        y = m.b(m.a(x))
        return x + (y * torch.rand_like(y[:, :1, :1, :1]).round() if m.training else y)

    assert converted(dropped).quantization.train_graph.shortcuts == {"a"}


def test_copies_and_checkpoints_keep_the_rounding(tmp_path):
    model, x = converted(), images()
    qt.save(model, tmp_path / "model.safetensors")
    loaded = qt.load(tmp_path / "model.safetensors", network(blocks))
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.quantization.eval_graph.shortcuts == {"a", "c"}
        assert torch.equal(other(x), model(x))


def test_a_version_1_checkpoint_keeps_its_shortcuts_in_float(tmp_path):
    model, path = converted(), tmp_path / "model.safetensors"
    qt.save(model, path)
    header = read_json_header(path, "checkpoint", 2, "")
    assert header["checkpoint_version"] == 2
    write_tensors(path, model.state_dict(), header | {"checkpoint_version": 1})
    loaded = qt.load(path, network(blocks))
    assert not loaded.quantization.train_graph.shortcuts
    assert not torch.equal(loaded(images()), model(images()))
    qt.save(loaded, path)
    assert read_json_header(path, "checkpoint", 2, "")["checkpoint_version"] == 1


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    model, path = converted(), tmp_path_factory.mktemp("shortcuts") / "model.onnx"
    assert qt.export(model, (images(),), path).largest_difference < 1e-4
    return model, path


def test_no_floats_pass_between_the_blocks(portable):
    assert [variant_of(node) for node in onnx.load(portable[1]).graph.node] == [
        "Quantize_rounded",
        *["Conv2d_ternary_levels_relu_rounded"] * 2,
        "Conv2d_ternary_levels_none_addint8_rounded",
        "Conv2d_ternary_levels_relu_rounded",
        "Conv2d_ternary_levels_none_addint8_float",
        "Transpose",
    ]
    layers = {layer.name: layer for layer in qt.read_layers(portable[1])}
    assert (layers["b"].residual_scale, layers["b"].residual_zero_point) == (
        layers["a"].input_scale,
        -127,
    )


def test_nan_reaches_the_same_outputs_everywhere(portable):
    x = images(size=13)
    x[1, 0, 0, 0] = torch.nan
    expected = portable[0](x).isnan()
    assert expected.any() and not expected[1].all()
    for session in (create_session(portable[1]), qt.open_session(portable[1])):
        found = session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]
        np.testing.assert_array_equal(np.isnan(found), expected)


def test_validation_catches_a_wrong_scale(portable, tmp_path):
    def edit(file):
        (node,) = (node for node in file.graph.node if node.name == "b")
        next(a for a in node.attribute if a.name == "residual_scale").f *= 1.001

    with pytest.raises(qt.ValidationError, match="Layer b"):
        qt.validate(portable[0], (images(),), edited_copy(portable[1], tmp_path / "m.onnx", edit))


@pytest.mark.parametrize("target", ["ort", "standard", "qonnx", "c"])
def test_every_target_rounds_it_too(portable, tmp_path, target):
    """On inputs beyond the range, where a shortcut in float would be far off."""
    path = tmp_path / ("net.c" if target == "c" else "model.onnx")
    assert qt.export(portable[0], (3 * images(),), path, target=target).largest_difference < 1e-4
