"""Attention and LayerNorm against their ONNX functions, and with wrong attributes and inputs."""

import itertools
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from quantize_tool.formats.layers import OPSET
from quantize_tool.formats.transformer import Attention, Heads, LayerNorm
from quantize_tool.runtime.session import create_session
from quantize_tool.targets.functions import IR_VERSION
from quantize_tool.targets.nodes import NodeWriter
from tests.runtime.kernels.sessions import load, run

TOKENS_FIRST, HEADS_FIRST = (0, 2, 1, 3), (0, 1, 2, 3)
ATTENTION = Attention(
    (Heads(TOKENS_FIRST, 1, 4), Heads(HEADS_FIRST, 0, 3), Heads((1, 2, 0, 3), 2, 5)),
    output_perm=(2, 0, 1, 3), scale=0.3, is_masked=True, is_guarded=True,
)  # fmt: skip
SHAPES = {"query": (2, 7, 4, 20), "key": (2, 3, 70, 20), "value": (70, 2, 5, 20), "mask": (7, 70)}
NORM_SHAPES = {"x": (2, 3, 37), "gain": (37,), "bias": (37,)}


def model_of(step, names, has_functions=False):
    inputs = [ir.val(name, ir.DataType.FLOAT) for name in names]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name="single")
    model = ir.Model(graph, ir_version=IR_VERSION)
    graph.append(node := NodeWriter(model).step_node(step, inputs, "node"))
    for value, name in zip(node.outputs, ("y", "present_key", "present_value"), strict=False):
        value.name, value.dtype = name, ir.DataType.FLOAT
    graph.outputs.extend(node.outputs)
    if not has_functions:
        model.functions.clear()
    return ir.to_proto(model)


def feed_of(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def compared(step, feed):
    expected = run(create_session(model_of(step, feed, True).SerializeToString()), feed)
    for instruction_set in ("", "reference"):
        found = run(load(model_of(step, feed), instruction_set, threads=2), feed)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    return expected


@pytest.mark.parametrize(("masked", "guarded"), list(itertools.product([False, True], repeat=2)))
def test_attention_equals_its_function_with_nan_and_hidden_keys(masked, guarded):
    feed = feed_of(SHAPES)
    feed["query"][0, 1, 1, 0] = np.nan
    feed["mask"][2], feed["mask"][3], feed["mask"][4, 9:] = -np.inf, np.finfo("f").min, -np.inf
    if not masked:
        del feed["mask"]
    y = compared(replace(ATTENTION, is_masked=masked, is_guarded=guarded), feed)
    assert np.isnan(y).any() != guarded


def test_layer_norm_equals_its_function_with_a_nan_too():
    feed = feed_of(NORM_SHAPES)
    feed["x"][0, 1, 5] = np.nan
    assert np.isnan(compared(LayerNorm(0.01), feed)).sum() == 37


@pytest.mark.parametrize("tokens", [1, 14, 257])
def test_attention_is_as_exact_as_float32(tokens):
    """With the values an identity matrix, the output is the softmax itself."""
    scores = np.random.default_rng(0).uniform(-20, 0, (1, 1, tokens, tokens)).astype("f")
    identity = np.eye(tokens, dtype="f")[None, None]
    feed = {"query": scores, "key": identity, "value": identity}
    step = Attention((Heads(HEADS_FIRST, 0, 1),) * 3, HEADS_FIRST, 1.0, False, False)
    weights = np.exp((scores - scores.max(-1, keepdims=True)).astype(float))
    found = run(load(model_of(step, feed), threads=2), feed)
    np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True), rtol=1e-6)


def test_the_cut_among_threads_changes_no_bit_of_attention():
    """Cut in four, these queries leave a last share of three."""
    step = Attention((Heads(HEADS_FIRST, 0, 1),) * 3, HEADS_FIRST, 0.1, False, False)
    feed = feed_of({"query": (1, 1, 21, 64)} | dict.fromkeys(["key", "value"], (1, 1, 20000, 64)))
    alone, shared = (load(model_of(step, feed), threads=count) for count in (1, 2))
    expected = run(alone, feed)
    for _ in range(6):
        np.testing.assert_array_equal(run(shared, feed), expected)


def test_layer_norm_of_nearly_equal_values():
    feed = feed_of({"x": (5, 37), "gain": (37,), "bias": (37,)})
    feed["x"] += 1000
    x = feed["x"].astype(float)
    normal = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    found = run(load(model_of(LayerNorm(1e-12), feed)), feed)
    np.testing.assert_allclose(found, normal * feed["gain"] + feed["bias"], atol=2e-6)


def test_empty_batch_of_attention():
    feed = feed_of(SHAPES | {"query": (0, 7, 4, 20), "key": (0, 3, 70, 20)})
    assert run(load(model_of(ATTENTION, feed)), feed).shape == (7, 0, 3, 20)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output_perm": (0, 1, 3, 2)}, "output_perm must"),
        ({"output_perm": (0, 3)}, "output_perm must"),
        ({"operands": (Heads((0, 0, 2, 3), 0, 1),) * 3}, "query_perm must"),
        ({"operands": (Heads(HEADS_FIRST, -1, 1),) * 3}, "query_heads must"),
        ({"scale": 1}, "scale is missing or has the wrong type"),
    ],
)
def test_bad_files_of_attention(change, message):
    with pytest.raises(Exception, match=message):
        load(model_of(replace(ATTENTION, **change), SHAPES))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("query", (2, 7, 3, 20), "query has too few heads"),
        ("query", (7, 4, 20), "query must have 4 dimensions"),
        ("key", (3, 3, 70, 20), "key has shape"),
        ("key", (2, 3, 70, 1), "key has shape"),
        ("value", (69, 2, 5, 20), "value has shape"),
        ("mask", (7, 69), "mask has shape"),
        ("mask", (1, 1, 1, 1, 70), "mask must have at most 4"),
        ("gain", (36,), "gain has shape"),
        ("bias", (), "bias has shape"),
        ("x", (), "x cannot have 0"),
    ],
)
def test_bad_files_give_wrong_shapes(name, shape, message):
    step, shapes = (ATTENTION, SHAPES) if name in SHAPES else (LayerNorm(1e-5), NORM_SHAPES)
    with pytest.raises(Exception, match=message):
        run(load(model_of(step, shapes)), feed_of(shapes | {name: shape}))
