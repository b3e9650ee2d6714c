"""Each ONNX function against the formulas of docs/formats.md, written again in PyTorch."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from quantize_tool.formats.codecs import CODECS
from tests.layer_models import random_layer, single_layer_model


def run(layer, **feeds):
    session = onnxruntime.InferenceSession(single_layer_model(layer).SerializeToString())
    return session.run(None, feeds)[0]


def weight_of(layer):
    codes = layer.codes.reshape(len(layer.codes), -1)
    scale = np.where(codes > 0, layer.positive_scale[:, None], layer.negative_scale[:, None])
    return (codes * scale).reshape(layer.weight_shape)


def quantized_input(layer, x):
    if layer.input_kind == "float":
        return x
    if layer.input_kind == "int8" and layer.kind == "Linear":
        step = np.abs(x).max(-1, keepdims=True) / np.float32(127)
        return np.rint(x / step) * step
    if layer.input_kind == "int8":
        level = np.clip(np.rint(x / layer.input_scale) + layer.zero_point, -127, 127)
    else:
        edges = layer.thresholds.reshape(*layer.thresholds.shape, *[1] * (x.ndim - 2))
        passed = sum(x >= edge for edge in edges)
        level = 2 * passed - 1 if layer.input_kind == "binary" else passed - 1
    return ((level - layer.zero_point) * layer.input_scale).astype(np.float32)


@pytest.mark.parametrize("encoding", CODECS)
@pytest.mark.parametrize(
    ("input_kind", "zero_point"),
    [("float", 0), ("int8", 0), ("int8", -127), ("ternary", -1), ("binary", 0), ("binary", -1)],
)
def test_convolution(encoding, input_kind, zero_point):
    layer = random_layer(
        "Conv2d", encoding, (6, 3, 3, 2), input_kind, zero_point=zero_point, group=2,
        strides=(2, 1), pads=(1, 0, 1, 2), activation="relu", has_residual=True,
        negative_scale=np.linspace(-1, 2, 6, dtype=np.float32),
    )  # fmt: skip
    x = torch.randn(2, 6, 7, 5).numpy()
    padded = F.pad(torch.tensor(quantized_input(layer, x)), (0, 2, 1, 1))
    weight, bias = torch.tensor(weight_of(layer)), torch.tensor(layer.bias)
    product = F.conv2d(padded, weight, bias, (2, 1), groups=2)
    residual = torch.randn_like(product)
    found = run(layer, x=x, residual=residual.numpy())
    np.testing.assert_allclose(found, (product + residual).relu(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("input_kind", ["float", "int8", "ternary", "binary"])
@pytest.mark.parametrize("activation", ["none", "relu6", "gelu"])
def test_linear(input_kind, activation):
    layer = random_layer("Linear", "ternary", (5, 13), input_kind, activation=activation)
    x = torch.randn(4, 13).numpy()
    product = torch.tensor(quantized_input(layer, x) @ weight_of(layer).T + layer.bias)
    expected = product if activation == "none" else getattr(F, activation)(product)
    np.testing.assert_allclose(run(layer, x=x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("encoding", CODECS)
def test_linear_in_every_format(encoding):
    layer = random_layer("Linear", encoding, (5, 13), negative_scale=np.arange(5, dtype="f"))
    x = torch.randn(4, 13).numpy()
    expected = x @ weight_of(layer).T + layer.bias
    np.testing.assert_allclose(run(layer, x=x), expected, rtol=1e-4, atol=1e-3)


def test_both_zeros_count_as_positive():
    layer = random_layer("Linear", "binary", (3, 2), "binary", thresholds=np.zeros((1, 2), "f"))
    zeros, ones = np.array([[0.0, -0.0]], "f"), np.ones((1, 2), "f")
    np.testing.assert_array_equal(run(layer, x=zeros), run(layer, x=ones))


@pytest.mark.parametrize("encoding", CODECS)
@pytest.mark.parametrize("ids", [[[3, 0, 3]], np.zeros((0, 2))])
def test_embedding(encoding, ids):
    layer, ids = random_layer("Embedding", encoding, (4, 11)), np.array(ids, np.int64)
    np.testing.assert_array_equal(run(layer, x=ids), weight_of(layer)[ids])
