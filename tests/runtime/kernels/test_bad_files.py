"""A damaged node or a wrong input gives an onnxruntime error that says what is wrong."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from quantize_tool.formats.levels import PoolWindow, Quantizer
from tests.layer_models import random_layer, random_quantizer, with_weight
from tests.runtime.kernels.sessions import kernel_model, kernel_session, load, random_feed, run

CONV = random_layer("Conv2d", "ternary", (4, 3, 3, 3), "ternary", has_residual=True)
LINEAR = random_layer("Linear", "binary", (4, 9), "int8")
ON_LEVELS = random_layer(
    "Conv2d", "int4", (4, 3, 3, 3), "int6", takes_levels=True,
    pooling=PoolWindow((2, 2), (2, 2), (0,) * 4), output=random_quantizer("ternary", 4),
)  # fmt: skip
ADDS_LEVELS = replace(ON_LEVELS, pooling=None, has_residual=True, residual_scale=0.1)


def with_attribute(layer, name, value):
    model = kernel_model(layer)
    attributes = model.graph.node[0].attribute
    attributes.remove(next(attribute for attribute in attributes if attribute.name == name))
    if value is not None:
        attributes.append(helper.make_attribute(name, value))
    return model


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("format_version", 4, "format_version is 4.*Upgrade"),
        ("format_version", None, "format_version is missing"),
        ("weight_shape", None, "weight_shape is missing"),
        ("weight_shape", [4, 27], "weight_shape is"),
        ("weight_shape", [0, 3, 3, 3], "weight_shape is"),
        ("weight_shape", [4, -3, -3, 3], "weight_shape is"),
        ("weight_shape", [4, 2**31 - 1, 2**31 - 1, 2**31 - 1], "too large"),
        ("weight_shape", [4, 2**22, 1, 1], "weights per output"),
        ("weight_shape", [5, 3, 3, 3], "positive_scale has shape"),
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
    with pytest.raises(Exception, match=f"layer layer: .*{message}"):
        load(with_attribute(CONV, name, value))


@pytest.mark.parametrize(
    ("name", "value"),
    [("residual_scale", None), ("residual_scale", -1.0), ("residual_zero_point", 3)],
)
def test_wrong_rounding_of_a_residual(name, value):
    with pytest.raises(Exception, match=f"layer layer: .*{name}"):
        load(with_attribute(ADDS_LEVELS, name, value))


def test_a_residual_of_the_other_type():
    model = kernel_model(ADDS_LEVELS)
    variant = next(a for a in model.graph.node[0].attribute if a.name == "variant")
    variant.s = variant.s.replace(b"addint8", b"add")
    with pytest.raises(Exception, match="residual has the wrong type"):
        run(load(model), random_feed(ADDS_LEVELS, (1, 3, 4, 4)))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("format_version", 1, "needs version 2"),
        ("variant", None, "variant is missing"),
        ("variant", "Conv2d_int5_levels_none_pool_float_compared", "variant does not name"),
        ("variant", "Conv2d_int4_levels_none_pool_compared", "variant does not name"),
        ("input_levels", 0, "input_levels cannot be 0"),
        ("input_levels", 3, "thresholds must be an initializer"),
        ("zero_point", -127, "zero_point cannot be -127"),
        ("output_levels", 255, "output_levels cannot be 255"),
        ("output_levels", 2, "output_thresholds has shape"),
        ("output_zero_point", 5, "output_zero_point cannot be 5"),
        ("pool_shape", [2], "pool_shape is"),
        ("pool_strides", [0, 1], "pool_strides is"),
        ("pool_pads", [0, 0, 2, 0], "an input in every window"),
        ("ceil_mode", None, "ceil_mode is missing"),
    ],
)
def test_wrong_attribute_of_a_layer_on_levels(name, value, message):
    with pytest.raises(Exception, match=f"layer layer: .*{message}"):
        load(with_attribute(ON_LEVELS, name, value))


@pytest.mark.parametrize(
    ("encoding", "byte"), [("ternary2", 243), ("int4", 0x0F), ("int4", 0xF0), ("int8", 128)]
)
def test_invalid_code_or_short_row(encoding, byte):
    layer = random_layer("Linear", encoding, (4, 9), "int8")
    with pytest.raises(Exception, match="packed has shape"):
        load(kernel_model(with_weight(layer, packed=layer.packed[:, :-1])))
    layer.packed[-1, -1] = byte
    with pytest.raises(Exception, match=f"byte {byte}, which is not made of {encoding} codes"):
        load(kernel_model(layer))


def test_wrong_output_scale():
    layer = replace(ON_LEVELS, output=Quantizer("int8", scale=np.array(0, "f")))
    with pytest.raises(Exception, match="output_scale must be finite and above 0"):
        load(kernel_model(layer))


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 5, 5, 4), "x has shape"), ((1, 3, 5, 3), "pooling window")]
)
def test_wrong_shape_of_levels(shape, message):
    with pytest.raises(Exception, match=message):
        run(kernel_session(ON_LEVELS), {"x": np.zeros(shape, np.uint8)})


def test_bytes_that_are_no_level_do_no_harm():
    layer = random_layer("Conv2d", "int4", (4, 32, 3, 3), "int6", takes_levels=True)
    x = np.random.default_rng(0).integers(255, size=(1, 12, 12, 32), dtype=np.uint8)
    assert np.isfinite(run(kernel_session(layer), {"x": x})).all()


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
    change = with_weight if fields.keys() <= vars(CONV.weight).keys() else replace
    with pytest.raises(Exception, match=message):
        load(kernel_model(change(CONV, **fields)))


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


@pytest.mark.parametrize("weight_shape", [(4, 3, 3, 3), (64, 8, 3, 3)], ids=["dots", "tables"])
def test_padding_that_would_exhaust_memory(weight_shape):
    layer = random_layer("Conv2d", "ternary", weight_shape, "ternary")
    layer = replace(layer, pads=(50_000,) * 4, dilations=(50_000,) * 2)
    with pytest.raises(Exception, match="far too large"):
        run(kernel_session(layer), random_feed(layer, (1, weight_shape[1], 5, 5)))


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
