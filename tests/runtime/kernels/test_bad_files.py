"""A damaged node or a wrong input gives an onnxruntime error that says what is wrong."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from tests.layer_models import random_layer
from tests.runtime.kernels.sessions import kernel_model, kernel_session, load, random_feed, run

CONV = random_layer("Conv2d", "ternary", (4, 3, 3, 3), "ternary", has_residual=True)
LINEAR = random_layer("Linear", "binary", (4, 9), "int8")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("format_version", 2, "format_version is 2.*Upgrade"),
        ("format_version", None, "format_version is missing"),
        ("weight_shape", None, "weight_shape is missing"),
        ("weight_shape", [4, 27], "weight_shape is"),
        ("weight_shape", [0, 3, 3, 3], "weight_shape is"),
        ("weight_shape", [4, -3, -3, 3], "weight_shape is"),
        ("weight_shape", [4, 2**31 - 1, 2**31 - 1, 2**31 - 1], "too large"),
        ("weight_shape", [4, 2**22, 1, 1], "weights per output"),
        ("weight_shape", [5, 3, 3, 3], "packed has shape"),
        ("strides", [0, 1], "strides is"),
        ("strides", [1], "strides is"),
        ("strides", [1.0, 1.0], "strides is"),
        ("dilations", [1, 2**62], "dilations is"),
        ("pads", [0, 0, -1, 0], "pads is"),
        ("pads", [0, 0], "pads is"),
        ("group", 0, "group must divide"),
        ("group", 3, "group must divide"),
        ("group", 2, "thresholds has shape"),
        ("group", "two", "group is missing or has the wrong type"),
        ("zero_point", -127, "zero_point cannot be -127"),
        ("zero_point", None, "zero_point is missing"),
    ],
)
def test_wrong_attribute(name, value, message):
    model = kernel_model(CONV)
    attributes = model.graph.node[0].attribute
    attributes.remove(next(attribute for attribute in attributes if attribute.name == name))
    if value is not None:
        attributes.append(helper.make_attribute(name, value))
    with pytest.raises(Exception, match=f"layer layer: .*{message}"):
        load(model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"packed": CONV.packed[:, :-1]}, r"packed has shape \[4, 5\], but must have \[4, 6\]"),
        ({"packed": CONV.packed[:-1]}, "packed has shape"),
        ({"packed": CONV.packed.ravel()}, "packed has shape"),
        ({"packed": np.full_like(CONV.packed, 243)}, "byte 243"),
        ({"packed": CONV.packed.astype(np.int8)}, "[Tt]ype"),
        ({"positive_scale": CONV.bias[:3]}, "positive_scale has shape"),
        ({"negative_scale": CONV.bias[:0]}, "negative_scale has shape"),
        ({"bias": CONV.bias[:1]}, "bias has shape"),
        ({"thresholds": CONV.thresholds[:1]}, "thresholds has shape"),
        ({"thresholds": None}, "thresholds must be an initializer"),
        ({"thresholds": None, "has_residual": False}, "thresholds is missing"),
        ({"input_scale": None}, "input_scale must be an initializer"),
        ({"input_scale": np.zeros(0, "f")}, "input_scale has shape"),
        ({"input_scale": np.array(0, "f")}, "input_scale must be finite and above 0"),
        ({"input_scale": np.array(np.nan, "f")}, "input_scale must be finite and above 0"),
    ],
)
def test_wrong_array(fields, message):
    with pytest.raises(Exception, match=message):
        load(kernel_model(replace(CONV, **fields)))


def test_weight_buffer_shorter_than_its_shape():
    model = kernel_model(CONV)
    packed = next(t for t in model.graph.initializer if t.name == model.graph.node[0].input[1])
    packed.raw_data = packed.raw_data[:-1]
    with pytest.raises(Exception, match="size"):
        load(model)


def test_weights_that_are_a_graph_input():
    model = kernel_model(LINEAR)
    model.graph.input.append(helper.make_tensor_value_info("given", 2, LINEAR.packed.shape))
    model.graph.node[0].input[1] = "given"
    with pytest.raises(Exception, match="packed must be an initializer"):
        load(model)


def test_padding_that_would_exhaust_memory():
    layer = replace(CONV, pads=(50_000,) * 4, dilations=(50_000,) * 2)
    with pytest.raises(Exception, match="far too large"):
        run(kernel_session(layer), random_feed(layer, (1, 3, 5, 5)))


def test_add_node_without_its_residual():
    model = kernel_model(CONV)
    del model.graph.node[0].input[-1]
    with pytest.raises(Exception, match="residual is missing"):
        run(load(model), random_feed(CONV, (1, 3, 5, 5)))


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (LINEAR, {"x": (2, 8)}, r"x has shape \[2, 8\], but must have \[2, 9\]"),
        (LINEAR, {"x": ()}, "x cannot have 0 dimensions"),
        (CONV, {"x": (1, 2, 5, 5), "residual": (1, 4, 3, 3)}, "x has shape"),
        (CONV, {"x": (1, 3, 2, 5), "residual": (1, 4, 0, 3)}, "smaller than the convolution's"),
        (CONV, {"x": (1, 3, 5, 5), "residual": (1, 4, 3, 1)}, "residual has shape"),
    ],
)
def test_wrong_input_shape(layer, shapes, message):
    with pytest.raises(Exception, match=message):
        run(kernel_session(layer), {name: np.zeros(shape, "f") for name, shape in shapes.items()})
