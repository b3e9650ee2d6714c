"""Every format and kind of input in every inner loop, against the ONNX function of the layer."""

import itertools

import numpy as np
import pytest
import torch

from quantize_tool.formats.codecs import CODECS
from quantize_tool.lowering.geometry import output_shape
from quantize_tool.runtime.session import create_session
from quantize_tool.targets.c.interface import Port
from quantize_tool.targets.c.program import Program, Untranslatable, new_tensor
from quantize_tool.targets.c.quantized import add_layer
from quantize_tool.targets.c.writing import print_program, tensor_of
from tests.c_programs import built
from tests.layer_models import random_layer, single_layer_model, with_weight

INPUTS = [("float", 0), ("int8", 0), ("int8", -127), ("int6", 0), ("int6", -32)]
INPUTS += [("ternary", 0), ("ternary", -1), ("binary", 0), ("binary", -1)]
#: The kind, the shapes of the weight and the input, and the other fields.
GEOMETRIES = [
    ("Linear", (7, 13), (1, 13), {"activation": "gelu"}),
    ("Linear", (5, 11), (2, 3, 11), {"has_residual": True}),
    ("Linear", (2, 2100), (1, 2100), {}),
    ("Conv1d", (6, 3, 3), (2, 3, 9), {"pads": (8, 0), "dilations": (2,), "activation": "relu"}),
    ("Conv2d", (9, 5, 3, 2), (1, 5, 7, 6), {"pads": (1, 0, 2, 1), "strides": (2, 1)}),
    ("Conv2d", (5, 1, 3, 3), (1, 1, 5, 5), {"pads": (1,) * 4, "dilations": (1, 2)}),
    ("Conv2d", (6, 1, 3, 3), (1, 6, 5, 4), {"pads": (1,) * 4, "group": 6, "has_residual": True}),
    ("Conv2d", (8, 3, 2, 2), (2, 6, 4, 4), {"group": 2, "activation": "relu6"}),
    ("Conv2d", (6, 2, 1, 1), (1, 4, 3, 3), {"group": 2, "pads": (1,) * 4}),
]


def cases():
    """Each input meets each geometry; formats and unequal scales take turns."""
    encodings = itertools.cycle(CODECS)
    pairs = itertools.product(INPUTS, GEOMETRIES)
    for seed, ((levels, zero_point), (kind, weight, shape, fields)) in enumerate(pairs):
        zero_point *= (kind, levels) != ("Linear", "int8")
        layer = random_layer(
            kind, next(encodings), weight, levels, seed, zero_point=zero_point, **fields
        )
        yield with_weight(layer, negative_scale=layer.negative_scale * (1 + seed % 2)), shape


@pytest.mark.slow
def test_layers_compute_what_their_onnx_functions_do(tmp_path):
    program, inputs, outputs, feed, expected = Program(), [], {}, {}, {}
    generator = torch.Generator().manual_seed(0)
    for number, (layer, shape) in enumerate(cases()):
        shapes = (
            {"x": shape} | {"residual": output_shape(layer, shape)}
            if layer.has_residual
            else {"x": shape}
        )
        given = {name: torch.randn(*size, generator=generator) for name, size in shapes.items()}
        ports = [Port(f"{n}{number}", f"{n}{number}", tuple(x.shape)) for n, x in given.items()]
        y = add_layer(program, layer, *map(tensor_of, ports))
        name = f"{number}: {layer.op_type}"
        outputs[Port(name, f"y{number}", y.shape)] = y
        session = create_session(single_layer_model(layer).SerializeToString(), optimize=False)
        (expected[name],) = session.run(None, {n: x.numpy() for n, x in given.items()})
        inputs += ports
        feed |= {port.name: x for port, x in zip(ports, given.values(), strict=True)}
    code = print_program(program, inputs, outputs, tmp_path / "net.c", {})
    for loop in ("floats", "floats_4", "levels", "levels_4", "levels_by_sign"):
        assert f".sum = qt_sum_{loop}," in code.source
    (found,) = built(code, tmp_path / "net.c").run([feed])
    for name, y in expected.items():
        np.testing.assert_allclose(found[name], y, atol=2e-5 * np.abs(y).max(), err_msg=name)


def test_nan_and_ids_out_of_range_give_nan_for_that_run_alone(tmp_path):
    program, ids = Program(), Port("ids", "ids", (2,))
    rows = add_layer(program, random_layer("Embedding", "int4", (5, 3)), tensor_of(ids))
    y = add_layer(program, random_layer("Linear", "ternary", (2, 3), "int8"), rows)
    code = print_program(program, [ids], {Port("y", "y", y.shape): y}, tmp_path / "net.c", {})
    samples = [[0, 4], [0, 5], [-1, 0], [1e30, 0], [np.nan, 0], [0, 4]]
    results = built(code, tmp_path / "net.c").run([{"ids": torch.tensor(x)} for x in samples])
    assert [int(found["y"].isnan().sum()) for found in results] == [0, 4, 4, 4, 4, 0]


def test_sums_that_could_overflow_are_refused():
    layer = random_layer("Linear", "int8", (1, 300_000), "int8")
    with pytest.raises(Untranslatable, match="overflow 32 bits"):
        add_layer(Program(), layer, new_tensor((1, 300_000)))
