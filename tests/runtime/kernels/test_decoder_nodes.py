"""A decoder's nodes against their ONNX functions, and with wrong attributes and inputs."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from quantize_tool.formats.decoder import CachedAttention, Gate, RmsNorm
from quantize_tool.runtime.session import create_session
from tests.runtime.kernels.sessions import load
from tests.runtime.kernels.test_transformer_nodes import compared, feed_of, model_of

ATTENTION = CachedAttention((6, 2), 16, (3, 0, 40), 0.3, True, True, True)


def feed_for(step, new=1, past=20, **changes):
    shapes = {"query": (2, new, 99), "key": (2, new, 32), "value": (2, new, 80)}
    shapes |= dict.fromkeys(["past_key", "past_value"], (2, 2, past, 16))
    shapes |= {"mask": (2, 1, new, past + new), "cos": (2, 1, new, 16), "sin": (new, 16)}
    return feed_of({name: (shapes | changes)[name] for name in step.inputs})


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize(("new", "past"), [(1, 20), (7, 0)])
def test_cached_attention_equals_its_function(flags, new, past):
    step = replace(ATTENTION, is_masked=flags[0], is_guarded=flags[1], is_rotary=flags[2])
    feed = feed_for(step, new, past)
    if step.is_masked:
        feed["mask"][0, 0, 0], feed["mask"][1, 0, 0, :2] = -np.inf, np.finfo("f").min
    expected = create_session(model_of(step, feed, True).SerializeToString()).run(None, feed)
    assert np.isnan(expected[0]).any() == (step.is_masked and not step.is_guarded)
    np.testing.assert_equal(expected[2][:, :, :past], feed["past_value"])
    for instruction_set in ("", "reference"):
        found = load(model_of(step, feed), instruction_set, threads=2).run(None, feed)
        for y, wanted in zip(found, expected, strict=True):
            assert y.shape == wanted.shape
            np.testing.assert_allclose(y, wanted, atol=1e-5)


def test_an_empty_step_keeps_the_cache():
    feed = feed_for(ATTENTION, new=0)
    y, *presents = load(model_of(ATTENTION, feed)).run(None, feed)
    assert y.shape == (2, 0, 96)
    np.testing.assert_equal(presents, [feed["past_key"], feed["past_value"]])


def test_a_present_in_the_memory_of_a_shorter_past_is_refused():
    feed = feed_for(ATTENTION)
    session = load(model_of(ATTENTION, feed))
    binding, memory = session.io_binding(), np.zeros((2, 2, 21, 16), np.float32)
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_input("past_key", "cpu", 0, np.float32, (2, 2, 20, 16), memory.ctypes.data)
    binding.bind_output("present_key", "cpu", 0, np.float32, memory.shape, memory.ctypes.data)
    with pytest.raises(Exception, match="must have the same shape"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("step", [RmsNorm(0.01), Gate("silu"), Gate("gelutanh")], ids=str)
def test_steps_on_rows_equal_their_functions_with_a_nan_too(step):
    feed = feed_of(dict(zip(step.inputs, [(2, 3, 150), (150,)], strict=False)))
    feed["x"][0, 1, 5] = np.nan
    assert np.isnan(compared(step, feed)).sum() == (1 if isinstance(step, Gate) else 150)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": (6, 4)}, "must divide"),
        ({"heads": (6, 0)}, "heads is"),
        ({"starts": (0, -1, 0)}, "starts is"),
        ({"size": 15}, "must be even"),
        ({"size": 2**40}, "size is"),
    ],
)
def test_bad_files_of_cached_attention(change, message):
    with pytest.raises(Exception, match=message):
        load(model_of(replace(ATTENTION, **change), ATTENTION.inputs))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("query", (2, 1, 98), "query has too few columns"),
        ("query", (2, 2, 99), "mask has shape|as many as the queries"),
        ("key", (2, 32), "key must have 3 dimensions"),
        ("key", (1, 1, 32), "the query's batch"),
        ("value", (2, 1, 71), "too few columns"),
        ("past_key", (2, 2, 19, 16), "past_key has shape"),
        ("past_value", (2, 3, 20, 16), "past_value has shape"),
        ("past_value", (2, 2, 20), "past_value has shape"),
        ("past_key", (2, 2, 30, 16), "needs its present in the same memory"),
        ("mask", (), "a column for each key"),
        ("mask", (3, 1, 1, 21), "mask has shape"),
        ("cos", (2, 6, 1, 16), "cos has shape"),
        ("sin", (8,), "sin has shape"),
    ],
)
def test_bad_files_give_cached_attention_wrong_shapes(name, shape, message):
    feed = feed_for(ATTENTION, **{name: shape})
    with pytest.raises(Exception, match=message):
        load(model_of(ATTENTION, feed)).run(None, feed)


@pytest.mark.parametrize(
    ("step", "message"), [(RmsNorm(1e-5), "gain has shape"), (Gate("silu"), "an even number")]
)
def test_bad_files_give_rows_wrong_shapes(step, message):
    feed = feed_of(dict(zip(step.inputs, [(2, 7), (6,)], strict=False)))
    with pytest.raises(Exception, match=message):
        load(model_of(step, feed)).run(None, feed)
