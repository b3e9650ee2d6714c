from dataclasses import asdict

import numpy as np
import onnx
import pytest

from quantize_tool.formats.levels import PoolWindow
from quantize_tool.runtime import open_session, read_layers
from quantize_tool.support.errors import InputError
from tests.layer_models import random_layer, random_quantizer, single_layer_model


def saved(tmp_path, layer, edit=lambda model: None):
    model = single_layer_model(layer)
    edit(model)
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(
    "layer",
    [
        random_layer("Conv2d", "ternary", (4, 3, 3, 2), "ternary", group=2, zero_point=-1),
        random_layer("Conv1d", "int8", (4, 3, 1), "int8", activation="relu6", has_residual=True),
        random_layer("Linear", "binary", (3, 17), "binary"),
        random_layer("Embedding", "ternary", (5, 7)),
    ],
    ids=lambda layer: layer.op_type,
)
def test_a_layer_reads_back_as_written(layer, tmp_path):
    (found,) = read_layers(saved(tmp_path, layer))
    np.testing.assert_equal(asdict(found), asdict(layer))


@pytest.mark.parametrize("kind", ["int6", "ternary"])
def test_a_layer_on_levels_reads_back_as_written(kind, tmp_path):
    layer = random_layer(
        "Conv2d", "int4", (4, 3, 3, 2), kind, takes_levels=True, gives_floats=kind == "int6",
        pooling=PoolWindow((3, 2), (2, 1), (1, 0, 1, 0), 1), output=random_quantizer(kind, 4),
    )  # fmt: skip
    (found,) = read_layers(saved(tmp_path, layer))
    np.testing.assert_equal(asdict(found), asdict(layer))


def newer_opset(model):
    next(opset for opset in model.opset_import if opset.domain).version = 4


def newer_node(model):
    next(a for a in model.graph.node[0].attribute if a.name == "format_version").i = 4


@pytest.mark.parametrize("edit", [newer_opset, newer_node])
def test_a_newer_version_is_refused(edit, tmp_path):
    with pytest.raises(InputError, match=r"format version 4.*Upgrade"):
        read_layers(saved(tmp_path, random_layer("Linear", "ternary", (3, 7)), edit))


@pytest.mark.parametrize(
    "fields",
    [
        {"positive_scale": np.ones(2, np.float32)},
        {"bias": np.ones(3, np.float64)},
        {"thresholds": np.ones((1, 7), np.float32)},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_an_array_of_the_wrong_shape_or_type_is_refused(fields, tmp_path):
    layer = random_layer("Linear", "ternary", (3, 7), "ternary", **fields)
    with pytest.raises(InputError, match=f"Layer layer .* is damaged .*{next(iter(fields))}"):
        read_layers(saved(tmp_path, layer))


def test_an_unknown_layer_type_is_refused(tmp_path):
    def rename(model):
        model.graph.node[0].op_type = "Linear_quinary_float_none"

    with pytest.raises(InputError, match="no layer type"):
        read_layers(saved(tmp_path, random_layer("Linear", "ternary", (3, 7)), rename))


@pytest.mark.parametrize("opener", [read_layers, open_session])
def test_files_that_are_not_whole_are_refused(opener, tmp_path):
    path = saved(tmp_path, random_layer("Linear", "ternary", (3, 7)))
    for content, cause in [(path.read_bytes()[:99], "cut short"), (b"", "holds no ONNX graph")]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            opener(path)
    with pytest.raises(InputError, match="absent"):
        opener(tmp_path / "absent")


def test_a_name_that_is_not_utf8_is_refused(tmp_path):
    path = saved(tmp_path, random_layer("Linear", "ternary", (3, 7)))
    with pytest.raises(InputError, match=r"not UTF-8\. Rename it"):
        open_session(path.rename(tmp_path / "caf\udce9.onnx"))
