"""A width is one row of the table, and another way of storing is one class and a row."""

import shutil

import numpy as np
import pytest
import torch
from onnx import TensorProto

import quantize_tool as qt
from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.codecs.codec import Codec
from quantize_tool.formats.codecs.digits import Digits
from quantize_tool.formats.layers import KERNEL_DOMAIN, merged
from quantize_tool.runtime.reader import load_onnx, read_metadata
from quantize_tool.runtime.session import create_session
from tests.layer_models import random_layer, single_layer_model
from tests.small_models import ConvNet, images, seeded
from tests.targets.networks import single_layer_file
from tests.targets.test_functions import weight_of
from tests.targets.test_ort import ort_model


class Backwards(Codec):
    """One stream with no rows in it, as an entropy code would be: the last code comes first."""

    def pack(self, codes):
        return codes.ravel()[::-1].copy().view(np.uint8)

    def unpack(self, packed, rows, length):
        return packed.view(np.int8)[::-1].reshape(rows, length)

    def size(self, rows, length):
        return rows * length

    def decode(self, op, packed, length):
        stream = op("Slice", packed, [-1], [-(2**62)], [0], [-1])
        codes = op("Cast", stream, to=TensorProto.INT8)
        return op("Reshape", codes, op("Concat", [-1], length, axis=0))


@pytest.fixture(autouse=True)
def toys(monkeypatch):
    quinary = Digits("quinary", range(-2, 3), version=4, base=5, digits_per_byte=3)
    for codec in (quinary, Backwards("backwards", range(-3, 4), version=4)):
        monkeypatch.setitem(CODECS, codec.name, codec)


def converted():
    recipe = qt.Recipe("quinary", "int8")
    return qt.convert(seeded(ConvNet), (images(),), recipe=recipe)


def test_a_new_width_is_fitted_exported_validated_and_read_back(tmp_path):
    model, path = converted(), tmp_path / "model.onnx"
    qt.finetune(model, [images(64)], epochs=0)
    assert qt.export(model, (images(),), path).largest_difference < 1e-4
    file = load_onnx(path)
    assert read_metadata(file)["format_version"] == 4
    # The kernel library has no such width, and keeps the other convolution.
    taken = {node.name for node in file.graph.node if node.domain == KERNEL_DOMAIN}
    assert "first" in taken and "middle" not in taken

    layer = next(layer for layer in qt.read_layers(path) if layer.name == "middle")
    quantizer = model.quantization.weight_quantizer("middle")
    codes = quantizer.codes(model.middle.weight.flatten(1))
    assert (layer.encoding, layer.packed.shape) == ("quinary", (8, 72 // 3))
    assert np.unique(layer.codes).tolist() == [-2, -1, 0, 1, 2]
    assert torch.equal(torch.from_numpy(layer.codes).flatten(1).float(), codes)


def test_a_new_width_is_on_offer_at_its_own_size():
    recipe = qt.Recipe().keeping(["middle=quinary"])
    summary = qt.summary(qt.convert(seeded(ConvNet), (images(),), recipe=recipe))
    assert list(summary.sizes) == ["binary", "ternary", "quinary", "ternary2", "int4", "int8"]
    assert summary.layers[1].bytes == 8 * (72 // 3 + 4 + 4)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_c_stores_a_new_width_in_the_narrowest_that_it_can_unpack(tmp_path):
    assert qt.export(converted(), (images(1),), tmp_path / "model.c", target="c").compiler
    assert "qt_unpack_ternary2" in (tmp_path / "model.c").read_text()


@pytest.mark.parametrize("encoding", ["quinary", "backwards"])
@pytest.mark.parametrize("kind", ["Linear", "Conv1d", "Embedding"])
def test_every_onnx_target_decodes_it(encoding, kind):
    shape = (6, 11, 1) if kind == "Conv1d" else (6, 11)
    layer = random_layer(kind, encoding, shape)
    weight = weight_of(layer).reshape(6, 11)
    if kind == "Embedding":
        x, expected = np.array([[4, 0]]), weight[[4, 0]]
    else:
        x, expected = np.eye(11, dtype="f").reshape(11, *shape[1:]), weight.T + layer.bias
    files = [single_layer_model(layer).SerializeToString()]
    files += [single_layer_file(layer, "standard", x.shape)]
    files += [ort_model(layer)] if kind == "Linear" else []
    for file in files:
        found = create_session(file, threads=1, optimize=False).run(None, {"x": x})[0]
        np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-5)


def test_a_stream_is_merged_and_read_back_by_rows(tmp_path):
    layers = [random_layer("Linear", "backwards", (3, 7), seed=seed) for seed in range(2)]
    (tmp_path / "m.onnx").write_bytes(single_layer_model(merged(layers)).SerializeToString())
    for found, layer in zip(qt.read_layers(tmp_path / "m.onnx"), layers, strict=True):
        np.testing.assert_equal(found.weight.unpacked(), layer.weight.unpacked())
