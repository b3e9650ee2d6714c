"""A decoder's Linear on floats, as onnxruntime runs it without the library."""

import numpy as np
import onnx
import onnxruntime
import pytest

from quantize_tool.runtime.float_twin import float_twin
from quantize_tool.runtime.session import PROVIDERS, create_session, session_options
from tests.coded_samples import with_codes
from tests.layer_models import random_layer, single_layer_model


@pytest.mark.parametrize(("top", "has_bias"), [(64, True), (127, False)])
def test_it_is_a_product_of_integers_as_exact_as_floats(top, has_bias, tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.integers(-top, top + 1, (70, 133)).astype(np.int8)
    codes[0] = top  # It would overflow a sum of 16 bits.
    fields = {} if has_bias else {"bias": np.zeros(70, np.float32)}
    layer = with_codes(random_layer("Linear", "int8", codes.shape, **fields), codes)
    x = rng.standard_normal((2, 4, 133), np.float32)
    x[0, 0, 5], x[0, 1], x[0, 2, 1:], x[0, 3, 7], x[1, 0] = 3000, 0, 0, np.nan, 1e-9
    exact = x.astype(float) @ codes.T * layer.positive_scale + layer.bias
    model = single_layer_model(layer, is_decoder=True)
    options = session_options(threads=1, kernels=False)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, PROVIDERS)
    optimized = onnx.load(tmp_path / "optimized.onnx").graph
    assert "MatMulIntegerToFloat" in {node.op_type for node in optimized.node}
    twin = create_session(float_twin(model).SerializeToString(), optimize=False)
    for each in (session, twin):
        (found,) = each.run(None, {"x": x})
        np.testing.assert_equal(np.isnan(found), np.isnan(exact))
        assert not (np.abs(found - exact) > 5e-6 * np.abs(exact).max(-1, keepdims=True)).any()
