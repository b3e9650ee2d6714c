"""The entropy code: its bytes, its size, its decoder in ONNX, and damaged streams."""

from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize_tool.formats.codecs import narrowest_width
from quantize_tool.formats.codecs.coded.stream import HEADER_BYTES
from quantize_tool.formats.layers import OPSET, STANDARD_DOMAIN
from quantize_tool.runtime.session import create_session
from quantize_tool.targets.function_builder import define
from quantize_tool.targets.functions import IR_VERSION
from tests.coded_samples import CODED, bell_codes, with_codes
from tests.layer_models import random_layer, single_layer_model

#: The example of docs/formats.md.
EXAMPLE = [7, 0, 0, 0, 2, 0, 0, 0, 1, 2, 2, 1, 0, 0, 0, 2, 4, 0, 0, 0, 0, 0, 0, 2, 6, 0, 0]
EXAMPLE += [1, 0, 0, 0, 0b10, 0, 0, 0, 1, 1, 0, 0, 1, 0, 0, 1, 255, 0, 5, 0b10]


@cache
def decoder():
    inputs = [ir.val("packed", ir.DataType.UINT8), ir.val("shape", ir.DataType.INT64)]
    node = ir.node("Decode", inputs, domain=STANDARD_DOMAIN)
    node.outputs[0].dtype = ir.DataType.INT8
    graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={"": OPSET}, name="decoder")
    model = ir.Model(graph, ir_version=IR_VERSION)
    define(model, STANDARD_DOMAIN, "Decode", ["packed", "shape"], {}, CODED.decode_as)
    return create_session(ir.to_proto(model).SerializeToString(), threads=1)


def decoded_in_onnx(packed, size):
    return decoder().run(None, {"packed": packed, "shape": np.array([size])})[0]


@st.composite
def weights(draw):
    shape, seed = (draw(st.integers(0, 40)), draw(st.integers(0, 200))), draw(st.integers(0, 99))
    rng = np.random.default_rng(seed)
    codes = {
        "zero": np.zeros(shape),
        "constant": np.full(shape, draw(st.integers(-127, 127))),
        "heavy-tailed": rng.standard_cauchy(shape) * draw(st.sampled_from([0.01, 0.3, 5])),
        "unequal rows": rng.normal(size=shape) * rng.choice([0, 0.4, 9], (shape[0], 1)),
        "uniform": rng.uniform(-127, 127, shape),
    }
    return np.rint(codes[draw(st.sampled_from(list(codes)))]).clip(-127, 127).astype(np.int8)


@settings(deadline=None, max_examples=150)
@given(weights())
def test_numpy_and_onnx_give_the_codes_back(codes):
    packed = CODED.pack(codes)
    np.testing.assert_array_equal(CODED.unpack(packed, *codes.shape), codes)
    np.testing.assert_array_equal(decoded_in_onnx(packed, codes.size), codes.ravel())


def test_the_documented_example():
    packed, codes = np.array(EXAMPLE, np.uint8), [0, 0, 1, -1, 0, 5, 0]
    assert CODED.unpack(packed, 1, 7).tolist() == [codes]
    assert decoded_in_onnx(packed, 7).tolist() == codes


@pytest.mark.parametrize(("spread", "overhead"), [(0.4, 1.05), (0.8, 1.035), (2, 1.03), (14, 1.02)])
def test_a_small_layer_is_near_its_entropy(spread, overhead):
    codes = bell_codes((384, 384), spread)
    counts = np.unique(codes, return_counts=True)[1]
    entropy = (counts * np.log2(codes.size / counts)).sum() / 8
    assert entropy < len(CODED.pack(codes)) < overhead * entropy


def test_zeros_are_nearly_free_and_rows_of_them_cheap():
    codes = bell_codes((256, 1024), 1)
    assert len(CODED.pack(0 * codes)) < 200
    added = len(CODED.pack(np.vstack([codes, 0 * codes]))) - len(CODED.pack(codes))
    assert 8 * added < 0.5 * codes.size


def test_a_cut_or_lengthened_stream_is_refused():
    packed = CODED.pack(bell_codes((4, 50), 1))
    for damaged in [*(packed[:end] for end in range(len(packed))), np.pad(packed, (0, 1))]:
        with pytest.raises(ValueError, match="cut short"):
            CODED.unpack(damaged, 4, 50)


def test_a_header_cannot_claim_more_codes_than_its_bytes_hold():
    packed = CODED.pack(np.zeros((4, 50), np.int8))
    with pytest.raises(ValueError, match="holds 200 codes"):
        CODED.unpack(packed, 2**20, 2**11)
    groups = -(-(2**31) // (int(packed[9]) * int(packed[10])))
    packed[:8] = np.array([2**31, groups], "<u4").view(np.uint8)
    with pytest.raises(ValueError, match="damaged header"):
        CODED.unpack(packed, 2**20, 2**11)


def test_whatever_damaged_stream_numpy_reads_onnx_reads_alike():
    sound, rng, read = CODED.pack(bell_codes((1, 900), 0.7)), np.random.default_rng(0), 0
    for place in [*range(HEADER_BYTES), *rng.integers(len(sound), size=300)]:
        packed = sound.copy()
        packed[place] ^= 1 << rng.integers(8)
        try:
            codes = CODED.unpack(packed, 1, 900)
        except ValueError:
            continue
        assert place >= HEADER_BYTES
        np.testing.assert_array_equal(decoded_in_onnx(packed, 900), codes[0])
        read += 1
    assert read


@pytest.mark.parametrize(
    ("kind", "stored", "steps"),
    [
        ("Linear", onnx.TensorProto.FLOAT, {"MatMul", "Add"}),
        ("Embedding", onnx.TensorProto.INT8, {"Gather", "Unsqueeze", "Cast", "Mul"}),
    ],
)
def test_onnxruntime_folds_all_of_the_decoder(kind, stored, steps, tmp_path):
    layer = with_codes(random_layer(kind, "coded", (30, 40)), bell_codes((30, 40), 1))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    onnxruntime.InferenceSession(single_layer_model(layer).SerializeToString(), options)
    graph = onnx.load(tmp_path / "folded.onnx").graph
    assert {node.op_type for node in graph.node} == steps
    assert [x.data_type for x in graph.initializer if len(x.dims) == 2] == [stored]


@pytest.mark.parametrize(
    ("codes", "name"),
    [([1, -1], "binary"), ([0], "ternary"), ([-4], "ternary2"), ([5], "int4"), ([-8], "int8")],
)
def test_the_narrowest_width(codes, name):
    assert narrowest_width(np.array(codes, np.int8)).name == name
