"""The library decodes a coded layer at load, and runs it as the same codes at a fixed width."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from quantize_tool.formats.codecs import CODECS, narrowest_width
from tests.coded_samples import CODED, bell_codes, with_codes
from tests.layer_models import random_layer, random_quantizer, with_weight
from tests.runtime.kernels.sessions import kernel_model, kernel_session, load, random_feed, run

LAYERS = {
    "linear": (random_layer("Linear", "int8", (70, 33), "int8"), (5, 33)),
    "conv": (random_layer("Conv1d", "int8", (6, 5, 3), "int8", has_residual=True), (2, 5, 9)),
    "winograd": (
        random_layer(
            "Conv2d", "int8", (16, 32, 3, 3), "int6", takes_levels=True,
            output=random_quantizer("int8", 16),
        ),
        (1, 32, 10, 10),
    ),
}  # fmt: skip
LINEAR = LAYERS["linear"][0]


def assert_same(layer, twin, shape):
    feed = random_feed(layer, shape)
    np.testing.assert_equal(*(kernel_session(x).run(None, feed) for x in (layer, twin)))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("top", [0, 1, 2, 4, 5, 7, 8, 127])
def test_it_gives_what_8_bit_codes_give(name, top):
    layer, shape = LAYERS[name]
    codes = bell_codes(layer.weight_shape, top, top)
    assert_same(with_codes(layer, codes), with_codes(layer, codes, CODECS["int8"]), shape)


@pytest.mark.parametrize("codes", [[-1, 1], [-1, 0, 1], [-7, 3]])
def test_float_inputs_and_two_scales(codes):
    layer = random_layer("Linear", "int8", (70, 33), negative_scale=np.arange(70, dtype="f"))
    codes = np.random.default_rng(0).choice(codes, (70, 33)).astype(np.int8)
    twin = with_codes(layer, codes, narrowest_width(codes))
    assert_same(with_codes(layer, codes), twin, (20, 33))


@pytest.mark.parametrize(("dtype", "power"), [(ir.DataType.FLOAT16, 4), (ir.DataType.BFLOAT16, 9)])
def test_scales_and_bias_in_16_bits(dtype, power):
    values = LINEAR.bias * np.logspace(-8, power, 70)
    values = values.astype(dtype.numpy()).astype(np.float32)
    twin = with_weight(replace(LINEAR, bias=values), positive_scale=values, negative_scale=values)
    layer = with_codes(twin, twin.codes)
    assert dtype in {tensor.data_type for tensor in kernel_model(layer).graph.initializer}
    assert_same(layer, twin, (5, 33))


@pytest.mark.parametrize("rows", [1, 4, 5])
def test_wide_codes_on_float_inputs_with_a_massive_channel(rows):
    layer = with_codes(random_layer("Linear", "int8", (70, 133)), bell_codes((70, 133), 4))
    assert np.abs(layer.codes).max() > 7
    x = random_feed(layer, (rows, 133))["x"]
    x[:, 5] = 3000
    exact = x.astype(float) @ layer.codes.T * layer.positive_scale + layer.bias
    found = run(kernel_session(layer), {"x": x})
    assert np.abs(found - exact).max() < 1e-6 * np.abs(exact).max()


def test_wide_codes_on_float_inputs_are_refused_in_a_convolution_or_with_two_scales():
    with pytest.raises(Exception, match="layer layer: codes beyond 7 need 8-bit"):
        load(kernel_model(random_layer("Conv1d", "coded", (4, 9, 1))))
    with pytest.raises(Exception, match="layer layer: codes beyond 7 on float inputs need equal"):
        load(kernel_model(random_layer("Linear", "coded", (4, 9), negative_scale=np.ones(4, "f"))))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([70, 2**20], "the coded stream holds another number"),
        # These two before the stream is read, which could stand for that many codes.
        ([70, 2**25], "weight_shape has more than"),
        ([2**16, 2**15], "positive_scale has shape"),
    ],
)
def test_a_shape_that_the_layer_cannot_have_is_refused(sizes, message):
    model = kernel_model(with_codes(LINEAR, LINEAR.codes))
    shape = next(a for a in model.graph.node[0].attribute if a.name == "weight_shape")
    shape.ints[:] = sizes
    with pytest.raises(Exception, match=f"layer layer: {message}"):
        load(model)


@pytest.mark.slow
def test_the_library_and_numpy_agree_on_damaged_streams():
    layer, rng = with_codes(LINEAR, bell_codes((70, 33), 0.7)), np.random.default_rng(0)
    feed, outcomes = random_feed(layer, (2, 33)), set()
    for trial in range(40):
        packed = layer.packed.copy()
        packed[rng.integers(len(packed) if trial % 2 else 60)] ^= 1 << rng.integers(8)
        damaged = with_weight(layer, packed=packed[: None if trial % 10 else -trial])
        try:
            codes = CODED.unpack(damaged.packed, 70, 33)
        except ValueError:
            model = kernel_model(layer)  # The exporter would refuse the damaged stream itself.
            name = model.graph.node[0].input[1]
            stream = next(tensor for tensor in model.graph.initializer if tensor.name == name)
            stream.CopyFrom(numpy_helper.from_array(damaged.packed, name))
            with pytest.raises(Exception, match="layer layer: the coded stream"):
                load(model)
            outcomes.add("refused")
        else:
            twin = with_codes(layer, codes, CODECS["int8"])
            np.testing.assert_equal(*(run(kernel_session(x), feed) for x in (damaged, twin)))
            outcomes.add("read")
    assert len(outcomes) == 2
