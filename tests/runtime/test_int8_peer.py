import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from quantize_tool.runtime.int8_peer import write_int8
from quantize_tool.runtime.session import create_session
from quantize_tool.support.errors import QuantizeError

_CONV = {"w": (4, 4, 1, 1), "b": (4,)}
#: Each has a body from x to y, and the shapes of its weights.
NETWORKS = {
    "norm over two axes": (
        "h = Conv(x, w, b) y = LayerNormalization<axis=-2>(h, scale, shift)",
        _CONV | {"scale": (8, 8), "shift": (8, 8)},
    ),
    "grouped transposed convolution": (
        "h = Conv(x, w, b) y = ConvTranspose<group=2>(h, up, shift)",
        _CONV | {"up": (4, 2, 1, 1), "shift": (4,)},
    ),
    "a layer that is called twice": (
        "_10 = Conv(x, w, _1) _11 = Tanh(_10) y = Conv(_11, w, _1)",
        {"w": (4, 4, 1, 1), "_1": (4,)},
    ),
    "a mask before a softmax": (
        """h = Conv(x, w, b) zero = Constant<value_float=0.0>() low = Constant<value_float=-1e9>()
        hidden = Less(x, zero) mask = Where(hidden, low, zero) s = Add(h, mask) y = Softmax(s)""",
        _CONV,
    ),
}


def int8_of(folder, body, shapes, **saving):
    """The form used, the share of the output that is error, and the file's operators."""
    generator = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 20]>
        net (float[rows, 4, 8, 8] x) => (float[rows, 4, 8, 8] y) {{ {body} }}"""
    )
    for name, shape in shapes.items():
        values = generator.standard_normal(shape, np.float32) / 2
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    source, target = folder / "float.onnx", folder / "int8.onnx"
    onnx.save(model, source, **saving)
    feed = {"x": generator.standard_normal((4, 4, 8, 8), np.float32)}
    feed["x"][..., 0] = 1  # So that no row is masked whole.
    form = write_int8(source, target, iter([feed]))
    wanted, found = (create_session(file).run(None, feed)[0] for file in (source, target))
    operators = {node.op_type for node in onnx.load(target).graph.node}
    return form, (found - wanted).std() / wanted.std(), operators


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_that_the_tools_trip_over_gets_a_static_file_near_float(name, tmp_path):
    form, error, operators = int8_of(tmp_path, *NETWORKS[name])
    assert form == "unsigned" and 0 < error < 0.1 and "QuantizeLinear" in operators


def test_weights_beside_the_float_file(tmp_path):
    saving = {"save_as_external_data": True, "size_threshold": 0}
    form, error, _ = int8_of(tmp_path, "y = MatMul(x, w)", {"w": (8, 8)}, **saving)
    assert form == "dynamic" and 0 < error < 0.05


def test_a_file_that_does_not_run_is_explained(tmp_path):
    with pytest.raises(QuantizeError, match="cannot quantize"):
        int8_of(tmp_path, "y = MatMul(x, w)", {"w": (3, 8)})
