"""The passes, through exported files. Each export validates itself, with and without kernels."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantize_tool as qt
from quantize_tool.runtime.reader import read_metadata, variant_of
from quantize_tool.runtime.session import create_session
from quantize_tool.validation import checks
from tests.conversion_checks import Net
from tests.small_models import convert_on_levels, edited_copy, images


def forward(m, x):
    x = F.max_pool2d(m.stem(x).relu(), 3, 2, 1)
    x = (m.second(m.first(x).relu()) + x).relu()
    x = torch.cat([F.silu(m.left(x)), F.hardswish(m.right(x))], 1)
    x = m.depthwise(F.max_pool2d(x, 2, 1))
    x = x * m.gate(x.mean((2, 3), keepdim=True)).sigmoid()
    x = F.max_pool2d(F.leaky_relu(m.norm(x)), 2, 1)
    return m.head((m.last(x) + x).mean((2, 3)))


def exported(path, scheme, activations, convert=convert_on_levels):
    torch.manual_seed(0)
    sizes = {"stem": (2, 32, 3), "first": (32, 32, 3), "second": (32, 32, 3), "left": (32, 8, 1)}
    sizes |= {"right": (32, 8, 1), "gate": (16, 16, 1), "last": (16, 16, 1)}
    layers = {name: nn.Conv2d(*size, padding="same") for name, size in sizes.items()}
    layers["depthwise"] = nn.Conv2d(16, 16, 3, padding=1, groups=16)
    model = Net(forward, norm=nn.BatchNorm2d(16), head=nn.Linear(16, 3), **layers).eval()
    nn.init.normal_(model.norm.weight)
    converted = convert(model, (images(size=13),), scheme, activations=activations)
    assert qt.export(converted, (images(size=13),), path).largest_difference < 1e-4
    return converted, path


@pytest.fixture(scope="module")
def int6(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("passes") / "model.onnx", "twn", "int6")


@pytest.mark.slow
def test_integers_flow_between_layers(int6):
    file = onnx.load(int6[1])
    assert [variant_of(node) for node in file.graph.node] == [
        "Quantize_rounded",
        "Conv2d_int8_levels_relu_pool_float_rounded",
        "Conv2d_ternary_levels_relu_rounded",
        "Conv2d_ternary_levels_relu_add_rounded",
        "Conv2d_ternary_levels_silu_rounded",
        "Conv2d_ternary_levels_hardswish_rounded",
        "Concat",
        "MaxPool_levels",
        "Conv2d_ternary_levels_none_float",
        *("ImageMean", "Quantize_rounded", "Conv2d_ternary_levels_none_float", "Sigmoid", "Mul"),
        *("Mul", "Add", "LeakyRelu", "MaxPool_float", "Quantize_rounded"),
        *("Conv2d_ternary_levels_none_add_float", "ImageMean", "Flatten", "Linear_int8_int8_none"),
    ]
    assert read_metadata(file)["format_version"] == 2


@pytest.mark.slow
def test_bytes_flow_between_layers(tmp_path):
    _, path = exported(tmp_path / "model.onnx", "twn", "int6", qt.convert)
    assert [variant_of(node) for node in onnx.load(path).graph.node][:10] == [
        "Quantize_bytes",
        "Conv2d_int8_bytes_relu_pool_bytes",
        "Conv2d_ternary_bytes_relu_bytes",
        "Conv2d_ternary_bytes_relu_add_bytes",
        "Conv2d_ternary_bytes_silu_bytes",
        "Conv2d_ternary_bytes_hardswish_bytes",
        "Concat",
        "MaxPool_levels",
        "Conv2d_ternary_bytes_none_bytes",
        "Dequantize_bytes",
    ]


def test_six_bits_go_only_where_winograd_runs(int6):
    six = [layer.name for layer in qt.read_layers(int6[1]) if layer.input_kind == "int6"]
    assert six == ["first", "second"]


def test_nan_gives_the_same_with_and_without_the_library(int6):
    x = images(size=13)
    x[1, 0, 5, 5] = torch.nan
    expected = int6[0](x).isnan()
    assert expected.any(1).tolist() == [False, True, False, False, False]
    for session in (create_session(int6[1]), qt.open_session(int6[1])):
        found = session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]
        np.testing.assert_array_equal(np.isnan(found), expected)


def test_validation_catches_levels_that_are_rounded_wrongly(int6, tmp_path, monkeypatch):
    def edit(file):
        first, second = (node for node in file.graph.node if node.name in ("first", "second"))
        first.input[-1] = second.input[-1]

    monkeypatch.setattr(checks, "check_contents", lambda stored, expected: None)
    with pytest.raises(qt.ValidationError, match="The input of layer second differs"):
        qt.validate(int6[0], (images(size=13),), edited_copy(int6[1], tmp_path / "m.onnx", edit))


@pytest.mark.slow
def test_values_that_leave_the_chain_keep_the_models_layout(tmp_path):
    def branches(m, x):
        shared = m.stem(x)
        pooled = F.max_pool2d(shared.relu(), 3, 2, ceil_mode=True)
        twice = m.twice(torch.cat([pooled, pooled], 1) * m.gain)
        other = m.other(F.avg_pool2d(shared, 2)) + x[:, :1, :1, :1]
        return shared, twice, twice.mean((2, 3), keepdim=True), other, m.raw(x) + x

    sizes = {"stem": (2, 4, 3), "twice": (8, 3, 1), "other": (4, 5, 1), "raw": (2, 2, 1)}
    layers = {name: nn.Conv2d(*size) for name, size in sizes.items()}
    model = Net(branches, gain=nn.Parameter(torch.randn(8, 1, 1)), **layers).eval()
    converted = qt.convert(model, (images(size=10),), "int4", activations="int8")
    qt.export(converted, (images(size=10),), tmp_path / "model.onnx")
    assert all(layer.takes_levels for layer in qt.read_layers(tmp_path / "model.onnx"))


def test_the_guard_after_attentions_softmax_is_one_step_that_gives_0_for_no_key(tmp_path):
    def attend(m, x, mask):
        heads = m.project(x)[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, mask[:, None])

    x, mask = torch.randn(2, 3, 4), torch.ones(2, 3, 3, dtype=torch.bool)
    mask[0, :, 1] = False
    mask[1, 0] = False  # PyTorch gives 0 for a query with no key, as padding on the left is.
    converted = qt.convert(Net(attend, project=nn.Linear(4, 4)).eval(), (x, mask))
    qt.export(converted, (x, mask), tmp_path / "model.onnx")
    operators = {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert "ThresholdedRelu" in operators and "IsNaN" not in operators


@pytest.mark.slow
def test_binary_levels_flow_too(tmp_path):
    _, path = exported(tmp_path / "model.onnx", "xnor", "binary")
    layers = {layer.name: layer.op_type for layer in qt.read_layers(path)}
    assert layers["first"] == "Conv2d_binary_levels_none_compared"
    assert layers["second"] == "Conv2d_binary_levels_none_add_float_compared"
