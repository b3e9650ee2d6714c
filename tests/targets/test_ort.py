import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from quantize_tool.formats.layers import OPSET
from quantize_tool.runtime.session import create_session
from quantize_tool.targets.functions import IR_VERSION
from quantize_tool.targets.nodes import NodeWriter
from quantize_tool.targets.ort import writing as ort
from tests.layer_models import random_layer, single_layer_model

UNEQUAL = {"negative_scale": np.linspace(-1, 2, 7, dtype=np.float32)}


def ort_model(layer):
    names = ["x", "residual"] if layer.has_residual else ["x"]
    inputs = [ir.val(name, ir.DataType.FLOAT) for name in names]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name="single")
    model = ir.Model(graph, ir_version=IR_VERSION)
    graph.append(ort.write_layer(NodeWriter(model), layer, inputs))
    graph.outputs.append(graph[-1].outputs[0])
    graph.outputs[0].name, graph.outputs[0].dtype = "y", ir.DataType.FLOAT
    return ir.to_proto(model).SerializeToString()


@pytest.mark.parametrize("encoding", ["ternary", "binary", "ternary2", "int4"])
@pytest.mark.parametrize("scales", [{}, UNEQUAL], ids=["equal", "unequal"])
@pytest.mark.parametrize("length", [1, 5, 11, 127, 128, 129, 640, 645])
def test_weights_are_exact(encoding, scales, length):
    """8 bits hold an identity matrix exactly, so the product is the weight itself."""
    layer = random_layer("Linear", encoding, (7, length), bias=np.zeros(7, np.float32), **scales)
    scale = np.where(layer.codes > 0, layer.positive_scale[:, None], layer.negative_scale[:, None])
    for optimize in (True, False):
        session = create_session(ort_model(layer), threads=1, optimize=optimize)
        found = session.run(None, {"x": np.eye(length, dtype=np.float32)})[0]
        np.testing.assert_allclose(found.T, layer.codes * scale, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("input_kind", ["float", "int8", "ternary", "binary"])
@pytest.mark.parametrize("rows", [(), (0,), (1,), (2, 3), (2, 1, 3)])
def test_a_layer_is_the_portable_one_but_for_rounding(input_kind, rows):
    fields = {"activation": "gelu", "has_residual": True, **UNEQUAL}
    layer = random_layer("Linear", "ternary", (7, 200), input_kind, **fields)
    rng = np.random.default_rng(0)
    feed = {
        "x": rng.standard_normal((*rows, 200), np.float32),
        "residual": rng.standard_normal((*rows, 7), np.float32),
    }
    expected = create_session(single_layer_model(layer).SerializeToString()).run(None, feed)[0]
    found = create_session(ort_model(layer)).run(None, feed)[0]
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize(("scales", "products"), [({}, 1), (UNEQUAL, 2)])
def test_onnxruntime_is_left_with_its_fast_product_and_no_float_weight(scales, products, tmp_path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    layer = random_layer("Linear", "ternary", (7, 300), **scales)
    onnxruntime.InferenceSession(ort_model(layer), options)
    graph = onnx.load(tmp_path / "folded.onnx").graph
    nodes = [node for node in graph.node if node.op_type != "Add"]
    assert [node.op_type for node in nodes] == ["MatMulNBits"] * products
    assert {a.i for node in nodes for a in node.attribute if a.name == "accuracy_level"} == {4}
    floats = [t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
    assert max(np.prod(tensor.dims) for tensor in floats) == 7 * 3
