"""The layers that take and give levels, against their ONNX functions and the reference kernel."""

import itertools

import numpy as np
import pytest

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.levels import BYTE_KINDS, INPUT_LEVELS, NAN_BYTE, PoolWindow
from tests.layer_models import random_layer, random_quantizer, with_weight
from tests.runtime.kernels.sessions import function_session, kernel_session, random_feed

KINDS = [kind for kind in INPUT_LEVELS if kind not in BYTE_KINDS]
SHAPE = (2, 32, 7, 10)
ENDINGS = [
    *({"activation": name} for name in ["none", "relu", "relu6", "gelu", "silu", "hardswish"]),
    {"activation": "relu", "has_residual": True},
    {"activation": "silu", "has_residual": True},
    {"activation": "relu", "has_residual": True, "residual_scale": 0.02},
    {"has_residual": True, "residual_scale": 0.01, "residual_zero_point": -127},
    {"activation": "relu", "pooling": PoolWindow((3, 3), (2, 2), (1, 1, 1, 1))},
    {"activation": "none", "pooling": PoolWindow((2, 3), (2, 2), (0, 0, 0, 0), ceil_mode=1)},
]


def layer_on_levels(encoding, kind, zero_point=0, **fields):
    layer = random_layer(
        "Conv2d", encoding, (19, 32, 3, 3), kind, takes_levels=True, zero_point=zero_point,
        pads=(1, 1, 1, 1), **fields,
    )  # fmt: skip
    # Outputs of a few units, so that their levels are not all at the ends of the range.
    scale = layer.positive_scale / np.float32(8 * layer.weight.codec.top)
    return with_weight(layer, positive_scale=scale, negative_scale=scale)


def assert_same(found, expected):
    for value, wanted in zip(found, expected, strict=True):
        assert (value.shape, value.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype == np.uint8:
            assert len(np.unique(wanted)) > 1
            np.testing.assert_array_equal(value == NAN_BYTE, wanted == NAN_BYTE)
            assert (value != wanted).sum() <= 2  # Values on an edge.
        else:
            np.testing.assert_allclose(value, wanted, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("encoding", CODECS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_product_equals_its_function_and_the_reference(encoding, kind):
    for zero_point in (0, INPUT_LEVELS[kind][0]):
        layer = layer_on_levels(encoding, kind, zero_point)
        feed = random_feed(layer, SHAPE)
        found = kernel_session(layer).run(None, feed)
        assert_same(found, function_session(layer).run(None, feed))
        np.testing.assert_array_equal(found, kernel_session(layer, "reference").run(None, feed))


@pytest.mark.parametrize("ending", ENDINGS, ids=str)
def test_every_ending_equals_its_function_with_a_nan_too(ending):
    for kind, gives_floats in zip(KINDS, itertools.cycle([False, True])):
        output = random_quantizer(kind, 19, INPUT_LEVELS[kind][0] * gives_floats)
        layer = layer_on_levels(
            "ternary", "int6", output=output, gives_floats=gives_floats, **ending
        )
        feed = random_feed(layer, SHAPE)
        feed["x"][1, 2, 3, 4] = NAN_BYTE
        if layer.residual_scale:
            feed["residual"][0, 6, 9, 18] = feed["residual"][0, 0, 0, 0] = NAN_BYTE
        expected = function_session(layer).run(None, feed)
        assert (expected[-1] == NAN_BYTE).any() == (output.rule == "rounded")
        assert_same(kernel_session(layer).run(None, feed), expected)


def test_empty_batch_of_levels():
    layer = layer_on_levels("ternary", "int8", output=random_quantizer("int8", 19), **ENDINGS[-2])
    found = kernel_session(layer).run(None, random_feed(layer, (0, *SHAPE[1:])))
    assert [value.shape for value in found] == [(0, 4, 5, 19)] * 2
