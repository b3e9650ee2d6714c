"""Layers that clearly win or lose with the library, as measured against their ONNX function."""

import pytest

from quantize_tool.targets.portable.kernel_rule import layers_on_levels, suits_library
from tests.layer_models import random_layer


@pytest.mark.parametrize(
    ("weight_shape", "size", "fields", "with_float"),
    [
        ((64, 64, 3, 3), 56, {}, True),
        ((512, 512, 3, 3), 7, {}, True),
        ((128, 64, 3, 3), 56, {"strides": (2, 2)}, True),
        ((512, 1024, 1, 1), 14, {}, True),
        ((256, 64, 3, 3), 14, {"group": 4}, True),
        ((16, 16, 3, 3), 32, {}, False),
        ((24, 96, 1, 1), 56, {}, False),
        ((640, 160, 1, 1), 4, {}, False),
        ((320, 320, 1, 1), 14, {}, False),
        ((96, 1, 3, 3), 56, {"group": 96}, False),
        ((256, 256, 3, 3), 2, {}, False),
        ((256, 64, 1, 1), 1, {}, False),
    ],
)
@pytest.mark.parametrize("batch", [1, 64])
def test_convolution(weight_shape, size, fields, with_float, batch):
    for input_kind, expected in [("float", with_float), ("int8", True)]:
        pads = (weight_shape[2] // 2,) * 4
        layer = random_layer("Conv2d", "ternary", weight_shape, input_kind, pads=pads, **fields)
        assert suits_library(layer, (batch, weight_shape[1] * layer.group, size, size)) == expected


@pytest.mark.parametrize(
    ("weight_shape", "size", "has_residual", "expected"),
    [
        ((256, 1024, 1, 1), 14, False, True),
        ((256, 64, 1, 1), 56, True, True),
        ((256, 64, 1, 1), 56, False, False),
        ((24, 144, 1, 1), 56, True, False),
    ],
)
def test_a_convolution_after_one_of_ours(weight_shape, size, has_residual, expected):
    layer = random_layer("Conv2d", "ternary", weight_shape, has_residual=has_residual)
    shape = (1, weight_shape[1], size, size)
    assert not suits_library(layer, shape)
    assert suits_library(layer, shape, follows_kernel=True) == expected


@pytest.mark.parametrize(
    ("layer", "input_shape", "expected"),
    [
        (random_layer("Linear", "ternary", (256, 256)), (1, 256), True),
        (random_layer("Linear", "ternary", (10, 256)), (1, 256), False),
        (random_layer("Linear", "ternary", (10, 256), "int8"), (1, 256), True),
        (random_layer("Linear", "int8", (256, 256), "int8"), (1, 256), True),
        (random_layer("Linear", "int8", (256, 256)), (1, 256), False),
        (random_layer("Linear", "int8", (1, 65537), "int8"), (1, 65537), False),
        (random_layer("Linear", "ternary2", (256, 256)), (1, 256), True),
        (random_layer("Conv2d", "int4", (64, 64, 3, 3)), (1, 64, 28, 28), True),
        (random_layer("Conv1d", "ternary", (64, 64, 3), "int6"), (1, 64, 64), False),
        (random_layer("Conv1d", "binary", (64, 64, 9)), (1, 64, 64), True),
        (random_layer("Conv1d", "binary", (16, 16, 5)), (1, 16, 256), False),
        (random_layer("Conv3d", "binary", (64, 64, 3, 3, 3)), (1, 64, 9, 9, 9), False),
        (random_layer("Embedding", "ternary", (256, 256)), (1, 8), False),
    ],
)
def test_other_layers(layer, input_shape, expected):
    assert suits_library(layer, input_shape) == expected


@pytest.mark.parametrize(
    ("input_kinds", "expected"),
    [(["float", "int8"], False), (["binary", "int8"], True), (["float", "int6"], True)],
)
def test_a_lone_convolution_takes_levels_only_for_winograd(input_kinds, expected):
    layers = [random_layer("Conv2d", "ternary", (4, 4, 3, 3), kind) for kind in input_kinds]
    assert bool(layers_on_levels(layers)) == expected
