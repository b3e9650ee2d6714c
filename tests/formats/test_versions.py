import itertools
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.layers import KERNEL_DOMAIN, OPSET, merged
from quantize_tool.formats.versions import KERNEL_SLOTS
from quantize_tool.runtime.reader import kernel_notes
from quantize_tool.targets.functions import IR_VERSION
from quantize_tool.targets.nodes import NodeWriter
from tests.layer_models import random_layer
from tests.runtime.kernels.sessions import load
from tests.targets.test_functions import weight_of


@pytest.fixture
def later(monkeypatch):
    """The name of an encoding that a later version adds."""
    monkeypatch.setitem(CODECS, "later", replace(CODECS["int4"], name="later", version=4))
    return "later"


def side_by_side(layers):
    """A model in which every layer reads `x` and is meant for the kernel library."""
    x = ir.val("x", ir.DataType.FLOAT)
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": OPSET}, name="layers")
    writer = NodeWriter(model := ir.Model(graph, ir_version=IR_VERSION))
    for number, layer in enumerate(layers):
        graph.append(node := writer.node(replace(layer, name=f"l{number}"), KERNEL_DOMAIN, x))
        node.outputs[0].dtype = ir.DataType.FLOAT
        graph.outputs.extend(node.outputs)
    return ir.to_proto(model)


def test_a_layer_has_the_highest_version_of_what_it_uses(later):
    for encoding, alone, with_more in [("ternary", 1, 2), ("int4", 2, 2), (later, 4, 4)]:
        linear = random_layer("Linear", encoding, (3, 7))
        conv = random_layer("Conv2d", encoding, (3, 2, 1, 1), "int8")
        assert linear.version == conv.version == alone
        changes = [{"takes_levels": True}, {"input_kind": "int6"}, {"residual_scale": 0.5}]
        for layer in (merged([linear, linear]), *(replace(conv, **change) for change in changes)):
            assert layer.attributes()["format_version"] == with_more


def test_the_library_leaves_a_later_version_to_its_function(later):
    layers = [random_layer("Linear", encoding, (3, 7)) for encoding in (later, "int4")]
    model, x = side_by_side(layers), np.eye(7, dtype=np.float32)
    # Without its function, the node of today's version can only run in the library.
    model.functions.remove(next(f for f in model.functions if f.name == "FloatsToFloats0"))
    for found, layer in zip(load(model).run(None, {"x": x}), layers, strict=True):
        np.testing.assert_allclose(found, weight_of(layer).T + layer.bias, atol=1e-4)


def test_a_variant_past_the_librarys_slots_is_named():
    choices = itertools.product(
        ["int4", "ternary2"],
        ["float", "int8", "ternary", "binary"],
        ["none", "relu", "relu6", "gelu"],
    )
    layers = [random_layer("Linear", e, (3, 7), i, activation=a) for e, i, a in choices]
    full, over = (side_by_side(layers[:count]) for count in (KERNEL_SLOTS, KERNEL_SLOTS + 1))
    assert kernel_notes(full) == []
    assert f"float speed: l{KERNEL_SLOTS}." in kernel_notes(over)[0]

    # The note is true: the library has exactly that many.
    del full.functions[:], over.functions[:]
    load(full)
    with pytest.raises(Exception, match=f"FloatsToFloats{KERNEL_SLOTS}"):
        load(over)
