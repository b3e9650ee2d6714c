"""The kernels against each node's own ONNX function, through onnxruntime.

compare_with_reference.cpp sweeps far more sizes, against the reference kernel.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.layers import KERNEL_DOMAIN
from quantize_tool.formats.packed_weight import PackedWeight
from tests.layer_models import random_layer, single_layer_model, with_weight
from tests.runtime.kernels.sessions import (
    ENCODINGS,
    INPUT_KINDS,
    VECTOR_SETS,
    function_session,
    kernel_session,
    load,
    random_feed,
    run,
)

every_instruction_set = pytest.mark.parametrize("instruction_set", [*VECTOR_SETS, "reference"])
every_input = pytest.mark.parametrize("input_kind", INPUT_KINDS)
#: Large enough for sum tables, where the weights and the input suit them.
SHAPES = {
    "Linear": ((387, 67), (2, 35, 67)),
    "Conv1d": ((131, 25, 3), (2, 25, 37)),
    "Conv2d": ((43, 9, 3, 3), (2, 9, 7, 10)),
}


def assert_matches_function(layer, feeds, instruction_set):
    kernel, function = kernel_session(layer, instruction_set), function_session(layer)
    for feed in feeds:
        expected = run(function, feed)
        found = run(kernel, feed)
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 * max(abs(expected).max(), 6))


def with_scales(layer, scales):
    positive = layer.positive_scale.copy()
    positive[1] = 0
    other = np.linspace(-1, 2, len(positive), dtype=np.float32)
    negative = {"equal": positive, "common ratio": positive * np.float32(1.3), "arbitrary": other}
    return with_weight(layer, positive_scale=positive, negative_scale=negative[scales])


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("encoding", ENCODINGS)
@every_input
def test_every_operator_on_floats(kind, encoding, input_kind):
    weight_shape, shape = SHAPES[kind]
    endings = list(itertools.product(["none", "relu", "relu6", "gelu"], [False, True]))
    for activation, add in endings if encoding == "ternary" else endings[len(input_kind) :: 8]:
        layer = random_layer(
            kind, encoding, weight_shape, input_kind, activation=activation, has_residual=add
        )
        assert_matches_function(layer, [random_feed(layer, shape)], "")


@every_instruction_set
@every_input
@pytest.mark.parametrize("scales", ["equal", "common ratio", "arbitrary"])
def test_linear_at_row_counts_round_each_tile(instruction_set, input_kind, scales):
    rows = [1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100]
    for encoding in ENCODINGS[len(scales) % 2 :: 2]:
        layer = random_layer("Linear", encoding, (387, 67), input_kind, activation="gelu")
        layer = with_scales(replace(layer, zero_point=-(input_kind == "ternary")), scales)
        feeds = [random_feed(layer, shape) for shape in [(67,), *((n, 67) for n in rows)]]
        assert_matches_function(layer, feeds, instruction_set)


@every_instruction_set
@pytest.mark.parametrize(
    ("input_kind", "zero_point"),
    [("float", 0), ("int8", 0), ("int8", -127), ("ternary", -1), ("binary", 0), ("binary", -1)],
)
def test_convolution_geometry(instruction_set, input_kind, zero_point):
    geometries = [
        ((132, 10, 3, 3), {"pads": (1, 1, 1, 1)}),
        ((132, 10, 3, 3), {"pads": (1, 0, 2, 3), "strides": (2, 3)}),
        ((132, 10, 3, 3), {"pads": (2, 3, 2, 3), "dilations": (2, 3)}),
        ((132, 30, 1, 5), {"pads": (0, 4, 0, 0), "dilations": (1, 2)}),
        ((18, 10, 1, 1), {"strides": (2, 2)}),
        ((18, 5, 2, 3), {"pads": (0, 1, 1, 1), "group": 3}),
        ((6, 1, 3, 3), {"pads": (1, 1, 1, 1), "group": 6}),
    ]
    variants = itertools.cycle(itertools.product(["equal", "common ratio", "arbitrary"], ENCODINGS))
    for (weight_shape, fields), (scales, encoding) in zip(geometries, variants, strict=False):
        layer = random_layer(
            "Conv2d", encoding, weight_shape, input_kind, zero_point=zero_point, **fields
        )
        layer = with_scales(replace(layer, has_residual=True), scales)
        channels = weight_shape[1] * layer.group
        feeds = [random_feed(layer, shape) for shape in [(1, channels, 7, 7), (3, channels, 9, 33)]]
        assert_matches_function(layer, feeds, instruction_set)


@pytest.mark.parametrize("instruction_set", VECTOR_SETS)
@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("input_kind", INPUT_KINDS[1:])
def test_integer_paths_equal_the_reference(instruction_set, kind, input_kind):
    weight_shape, shape = SHAPES[kind]
    encodings = ENCODINGS + ["int8"] * (input_kind == "int8")
    for encoding, scales in zip(encodings, itertools.cycle(["common ratio", "equal"])):
        layer = random_layer(kind, encoding, weight_shape, input_kind, has_residual=True)
        layer = with_scales(layer, scales)
        feed = random_feed(layer, shape)
        found = run(kernel_session(layer, instruction_set), feed)
        np.testing.assert_array_equal(found, run(kernel_session(layer, "reference"), feed))


@every_instruction_set
@pytest.mark.parametrize("input_kind", INPUT_KINDS[1:])
@pytest.mark.parametrize("depth", [16383, 40000])
def test_extreme_inputs_do_not_overflow(instruction_set, input_kind, depth):
    codes = np.repeat(np.array([[1], [-1]], np.int8), depth, axis=1)
    ones, zero_point = np.ones(2, np.float32), 0 if input_kind == "int8" else -1
    layer = replace(
        random_layer("Linear", "ternary", codes.shape, input_kind, zero_point=zero_point),
        weight=PackedWeight.of(CODECS["ternary"], codes, ones, ones), bias=0 * ones,
    )  # fmt: skip
    value = 127 if input_kind == "int8" else 2 * 0.7
    found = run(kernel_session(layer, instruction_set), {"x": np.full((65, depth), 127, "f")})
    np.testing.assert_allclose(found, [[value * depth, -value * depth]] * 65, rtol=1e-6)


@every_instruction_set
def test_ties_round_to_even(instruction_set):
    halves = np.arange(-130, 130, dtype=np.float32) + 0.5
    layer = random_layer("Conv1d", "binary", (1, 1, 1), "int8", input_scale=np.array(0.3, "f"))
    near = [np.nextafter(halves * layer.input_scale, np.float32(to)) for to in (-99, 99)]
    x = np.concatenate([halves * layer.input_scale, *near]).reshape(1, 1, -1)
    assert_matches_function(layer, [{"x": x}], instruction_set)

    row = np.concatenate([halves[3:-3], [127]], dtype=np.float32)
    linear = random_layer("Linear", "binary", (8, len(row)), "int8")
    feeds = [{"x": np.tile(row, (rows, 1))} for rows in (1, 32)]
    assert_matches_function(linear, [*feeds, {"x": np.zeros((33, len(row)), "f")}], instruction_set)


@every_instruction_set
@pytest.mark.parametrize("input_kind", ["ternary", "binary"])
def test_an_input_at_a_threshold_takes_the_level_above(instruction_set, input_kind):
    layer = random_layer("Linear", "binary", (8, 20), input_kind)
    layer.thresholds[-1, 0] = 0
    rows = np.concatenate([layer.thresholds, np.nextafter(layer.thresholds, np.float32(-9))])
    rows[:, 0] = -0.0
    feeds = [{"x": rows}, {"x": np.tile(rows, (32, 1))}]
    assert_matches_function(layer, feeds, instruction_set)


@every_instruction_set
@pytest.mark.parametrize("input_kind", ["float", "int8"])
@pytest.mark.parametrize("rows", [2, 32])
def test_nan_stays_in_its_row(instruction_set, input_kind, rows):
    layer = random_layer("Linear", "binary", (5, 20), input_kind, activation="relu")
    feed = random_feed(layer, (rows, 20))
    feed["x"][1, 3] = np.nan
    is_nan = np.isnan(run(kernel_session(layer, instruction_set), feed))
    assert is_nan[1].all() and is_nan.sum() == 5


@every_instruction_set
@pytest.mark.parametrize("encoding", ["binary", "ternary", "int4"])
@pytest.mark.parametrize("input_kind", INPUT_KINDS)
def test_nan_reaches_the_outputs_that_it_reaches_in_the_function(
    instruction_set, encoding, input_kind
):
    layer = random_layer("Conv2d", encoding, (96, 8, 3, 3), input_kind, group=2, activation="relu")
    feed = random_feed(layer, (2, 16, 9, 9))
    feed["x"][1, 9, 4, 1] = np.nan
    expected = np.isnan(run(function_session(layer), feed))
    assert expected.sum() == (48 * 3 * 2 if input_kind in ("float", "int8") else 0)
    np.testing.assert_array_equal(
        np.isnan(run(kernel_session(layer, instruction_set), feed)), expected
    )


@pytest.mark.parametrize("kind", SHAPES)
def test_empty_batch(kind):
    weight_shape, shape = SHAPES[kind]
    layer = random_layer(kind, "ternary", weight_shape, "int8", has_residual=True)
    feed = random_feed(layer, (0, *shape[1:]))
    assert run(kernel_session(layer), feed).shape == feed["residual"].shape


def test_a_row_does_not_depend_on_its_batch():
    layer = random_layer("Linear", "ternary", (400, 70), "int8", activation="gelu")
    session, x = kernel_session(layer), random_feed(layer, (70, 70))["x"]
    alone = [run(session, {"x": row}) for row in x]
    np.testing.assert_array_equal(run(session, {"x": x}), alone)


@pytest.mark.parametrize(
    ("kind", "weight_shape", "shape"),
    [("Linear", (300, 200), (200,)), ("Conv2d", (48, 24, 3, 3), (24, 12, 12))],
)
@pytest.mark.parametrize("input_kind", ["float", "int8"])
def test_concurrent_runs_on_a_thread_pool(kind, weight_shape, shape, input_kind):
    layer = random_layer(kind, "binary", weight_shape, input_kind)
    feeds = [random_feed(layer, (batch, *shape), seed=batch) for batch in range(1, 41)]
    alone, shared = kernel_session(layer), kernel_session(layer, threads=3)
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda feed: run(shared, feed), feeds))
    for feed, found in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(found, run(alone, feed))


@pytest.mark.parametrize("rows", [4, 6, 9])
def test_the_cut_among_threads_changes_no_bit_of_a_float_linear(rows):
    """A session's first runs cut the work for more threads than its later ones."""
    layer = random_layer("Linear", "int4", (64, 4096))
    session, feed = kernel_session(layer), random_feed(layer, (rows, 4096))
    assert len({run(session, feed).tobytes() for _ in range(8)}) == 1


def test_the_library_takes_a_node_that_also_has_a_function():
    model = single_layer_model(random_layer("Linear", "binary", (4, 4)), KERNEL_DOMAIN)
    # Only a kernel reads the override.
    with pytest.raises(Exception, match=r"QUANTIZE_TOOL_ISA is mmx, but .* runs: .*reference"):
        load(model, "mmx")
