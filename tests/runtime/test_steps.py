"""Steps on a file with a cache, copied or extended in place, and their timing."""

import json

import numpy as np
import onnx
import pytest

from quantize_tool.runtime import spare_room
from quantize_tool.runtime.bench_steps import measure_steps
from quantize_tool.runtime.library import find_library
from quantize_tool.runtime.session import create_session
from quantize_tool.runtime.steps import MODEL_FILE, CachedSteps, open_steps
from quantize_tool.support.errors import InputError
from tests.cached_graphs import PASTS, fused, logits_of, plain_decoder, saved
from tests.runtime.test_bench import FIXED_MODEL, command

needs_library = pytest.mark.skipif(not find_library(), reason="the library is not built")


@pytest.fixture
def folder(tmp_path):
    return saved(fused(plain_decoder()), tmp_path)


@pytest.mark.parametrize("kernels", [False, None])
def test_steps_equal_a_whole_pass_as_the_cache_outgrows_its_room(folder, kernels):
    steps = open_steps(folder, kernels=kernels, threads=2)
    stepped = logits_of(steps, (3, 1, 250, 1, 1, 1, 300, 1))
    np.testing.assert_allclose(stepped[:, 2:], logits_of(steps, (558,))[:, 2:], atol=2e-5)
    steps.start({})
    alone = steps.step(np.array([[1, 2, 3]]))
    steps.start({})
    np.testing.assert_allclose(steps.step(np.array([[1, 2, 3]] * 3))[2:], alone, atol=2e-5)


def test_a_caller_may_reuse_its_mask(folder):
    steps = open_steps(folder)
    tokens, mask = np.array([[3], [4]]), np.array([[1], [0]])
    steps.step(tokens, mask.copy())
    expected = steps.step(tokens + 1)
    steps.start({})
    steps.step(tokens, mask)
    mask[:] = 1
    np.testing.assert_array_equal(steps.step(tokens + 1, mask), expected)


@needs_library
def test_the_library_appends_in_place(folder):
    assert spare_room.library_takes_nodes()
    steps = open_steps(folder)
    logits_of(steps)
    assert not steps._cache


def test_a_cache_whose_length_is_read_has_no_room_to_spare():
    assert tuple(spare_room.roomy_caches(fused(plain_decoder()))) == PASTS
    reading = (
        "length = Shape<start=2, end=3>(past_key) ahead = Max(one, length) reach = Min(ahead, "
    )
    model = fused(plain_decoder(("reach = Add(query_counts, one", reading + "query_counts")))
    assert tuple(spare_room.roomy_caches(model)) == PASTS[1:]


def test_what_has_no_steps_is_refused(tmp_path, folder):
    with pytest.raises(InputError, match="holds neither"):
        open_steps(tmp_path / "onnx")
    with pytest.raises(InputError, match="has no cache"):
        CachedSteps(create_session(FIXED_MODEL.SerializeToString()))
    onnx.save(FIXED_MODEL, other := tmp_path / "other.onnx")
    with pytest.raises(InputError, match="unlike the other models"):
        measure_steps([folder, other])


@pytest.mark.slow
def test_bench_gives_tokens_a_second(folder):
    results = json.loads(command(folder, "--input-shape", "1,5", "--json"))["results"]
    assert [result["kernels"] for result in results] == [False, True][: 1 + bool(find_library())]
    for result in results:
        assert (result["prompt_tokens"], result["decoded_tokens"]) == (5, 5)
        assert min(result["prompt_tokens_per_second"], result["decoding_tokens_per_second"]) > 0
    assert "Decoding" in command(folder / MODEL_FILE)
