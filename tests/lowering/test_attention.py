"""Attention, its merged projections and LayerNorm. The export validates itself."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantize_tool as qt
from quantize_tool.runtime.float_twin import float_twin
from quantize_tool.runtime.reader import layer_nodes, read_metadata
from quantize_tool.runtime.session import PROVIDERS, create_session, session_options
from tests.conversion_checks import Net

NAMES = ["first", "query", "key", "value", "asking", "keys", "values", "shown"]


def heads(x):
    return x.unflatten(2, (2, 4)).transpose(1, 2)


def forward(m, x, mask):
    x = m.first(x)  # The layers on a model's own inputs keep them as floats.
    query, key, value = (heads(getattr(m, name)(x)) for name in NAMES[1:4])
    mixed = F.scaled_dot_product_attention(query, key, value, mask[:, None, None])
    hidden = m.norm(mixed.transpose(1, 2).flatten(2) + x)
    # Written by hand, with keys and values from another sequence.
    scores = heads(m.asking(hidden)) @ heads(m.keys(x)).transpose(2, 3) / 2
    crossed = scores.softmax(-1) @ heads(m.values(x))
    # Something else reads these weights, so they have to exist.
    shown = heads(m.shown(hidden))
    weights = (shown @ shown.transpose(2, 3)).softmax(-1)
    return crossed, weights @ shown, weights


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model = Net(forward, norm=nn.LayerNorm(8), **{name: nn.Linear(8, 8) for name in NAMES})
    nn.init.normal_(model.norm.weight), nn.init.normal_(model.norm.bias)
    example = torch.randn(2, 5, 8), torch.arange(5) < torch.tensor([[5], [3]])
    converted = qt.convert(model.eval(), example, "bitnet", quantize_all=True)
    path = tmp_path_factory.mktemp("attention") / "model.onnx"
    validation = qt.export(converted, example, path)
    assert validation.largest_difference < 1e-4
    return path, dict(zip(validation.input_shapes, example, strict=True))


@pytest.mark.slow
def test_what_is_fused_and_merged(exported):
    file = onnx.load(exported[0])
    layers = [node.name for node in layer_nodes(file)]
    assert layers == ["first", "query+key+value", "asking", "keys+values", "shown"]
    others = [node.op_type for node in file.graph.node if node.domain and node.name not in layers]
    assert others == ["Attention_masked_guarded", "LayerNorm", "Attention"]
    assert [node.op_type for node in file.graph.node].count("Softmax") == 1
    assert read_metadata(file)["format_version"] == 2


def test_merged_layers_are_read_back_one_by_one(exported):
    layers = qt.read_layers(exported[0])
    assert [(layer.name, layer.weight_shape) for layer in layers] == [(n, (8, 8)) for n in NAMES]


def test_onnxruntime_still_fuses_inside_the_functions(exported, tmp_path):
    options = session_options(threads=1, kernels=False)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(exported[0], options, PROVIDERS)
    operators = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert operators.count("FusedMatMul") >= 2


def test_the_float_twin_runs(exported):
    feed = {name: x.numpy() for name, x in exported[1].items()}
    twin = create_session(float_twin(onnx.load(exported[0])).SerializeToString())
    found, expected = twin.run(None, feed)[0], create_session(exported[0]).run(None, feed)[0]
    assert 0 < np.abs(found - expected).max() < 0.05 * np.abs(expected).max()
