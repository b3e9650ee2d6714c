import contextlib
import gc
import getpass
import resource
import signal
import stat
import sys
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import quantize_tool as qt
from quantize_tool.graph.model import float_view, state_of
from quantize_tool.lowering import translation
from quantize_tool.outputs import exporting
from quantize_tool.runtime.reader import load_onnx, read_metadata, stored_files, stored_size
from quantize_tool.targets import writing
from quantize_tool.validation import checks
from tests.small_models import ConvNet, images, seeded


@pytest.fixture(scope="module")
def model():
    converted = qt.convert(seeded(ConvNet, 48), (images(),), "tnn")
    converted.quantization.metadata = {"source": {"path": __file__}, "class_names": list("abc")}
    return converted


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    result = qt.export(model, (images(),), path)
    assert result.input_shapes == {"image": ["batch", 2, "size1", "size2"]}
    return path


@contextlib.contextmanager
def disk_full_after(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_no_float_copy_of_a_weight_remains(exported):
    file = onnx.load(exported)
    nodes = [*file.graph.node, *(node for function in file.functions for node in function.node)]
    tensors = [*file.graph.initializer, *(a.t for node in nodes for a in node.attribute)]
    floats = [np.prod(t.dims) for t in tensors if t.data_type == onnx.TensorProto.FLOAT]
    assert max(floats) == 2 * 48  # The thresholds; the smallest weight but one has 576 values.
    assert exported.stat().st_size < 48 * 48 * 10


def test_the_file_tells_nothing_of_the_users_machine(exported):
    content = exported.read_bytes()
    for private in (Path(__file__).parent, sys.prefix, exported.parent, ".py", getpass.getuser()):
        assert str(private).encode() not in content
    assert read_metadata(load_onnx(exported)) == {
        "seal": ANY,
        "format_version": 2,
        "target": "portable",
        "example_shapes": {"image": [2, 2, 6, 6]},
        "class_names": ["a", "b", "c"],
    }


def test_plain_onnxruntime_folds_to_ordinary_operators(exported, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    onnxruntime.InferenceSession(exported, options)
    graph = onnx.load(tmp_path / "folded.onnx").graph
    products = [node for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
    assert len(products) == 4
    stored = {tensor.name for tensor in graph.initializer}
    readers = (node for node in graph.node if node.op_type == "DequantizeLinear")
    stored |= {node.output[0] for node in readers if node.input[0] in stored}
    assert {node.input[1] for node in products} <= stored


def test_outputs_have_ordinary_permissions(model, exported, tmp_path):
    (ordinary := tmp_path / "ordinary").touch()
    qt.save(model, checkpoint := tmp_path / "m.safetensors")
    assert len({stat.S_IMODE(f.stat().st_mode) for f in (ordinary, exported, checkpoint)}) == 1


@pytest.mark.slow
def test_a_failed_validation_keeps_the_earlier_file(model, tmp_path, monkeypatch):
    qt.export(model, (images(),), path := tmp_path / "m.onnx", target="ort")
    earlier = path.read_bytes()
    monkeypatch.setattr(checks, "TOLERANCE", -1)
    with pytest.raises(qt.ValidationError):
        qt.export(model, (images(),), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == earlier


@pytest.mark.parametrize("what", ["file", "external data", "checkpoint"])
@pytest.mark.slow
def test_a_full_disk_keeps_the_earlier_file(model, what, tmp_path, monkeypatch):
    path = tmp_path / "out"
    qt.save(model, path) if what == "checkpoint" else qt.export(model, (images(),), path)
    earlier = path.read_bytes()
    if what == "external data":
        monkeypatch.setattr(writing, "SINGLE_FILE_LIMIT", 1000)
    # Only while writing: the limit would also hit the logs and caches of the libraries.
    owner, name = (qt, "save") if what == "checkpoint" else (writing, "save")
    monkeypatch.setattr(owner, name, disk_full_after(2000)(getattr(owner, name)), raising=False)
    with pytest.raises(qt.QuantizeError, match=f"Could not write in {tmp_path}: .*free some space"):
        qt.save(model, path) if what == "checkpoint" else qt.export(model, (images(),), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == earlier


@pytest.mark.parametrize("target", ["portable", "ort"])
@pytest.mark.slow
def test_external_data_is_validated_counted_and_replaced(model, target, tmp_path, monkeypatch):
    path, x = tmp_path / "m[1].onnx", images()
    (bystander := tmp_path / "m[1].onnx.mine.data").touch()
    monkeypatch.setattr(writing, "SINGLE_FILE_LIMIT", 1000)
    wide = qt.convert(seeded(ConvNet, 120), (x,), "tnn")
    qt.export(wide, (x,), path, target=target)
    _, first_data = stored_files(path)
    assert stored_size(path) == path.stat().st_size + first_data.stat().st_size
    assert first_data.stat().st_size > 120 * 120 * 9 / 5
    assert [layer.name for layer in qt.read_layers(path)] == ["first", "middle", "hidden", "last"]
    assert qt.open_session(path).run(None, {"image": x.numpy()})[0].shape == (5, 3)
    if target == "ort":
        return

    with monkeypatch.context() as failing, pytest.raises(qt.ValidationError):
        failing.setattr(checks, "TOLERANCE", -1)
        qt.export(model, (x,), path)
    qt.validate(wide, (x,), path)

    qt.export(model, (x,), path)
    assert set(tmp_path.iterdir()) == {*stored_files(path), bystander}
    assert not first_data.exists()

    data = stored_files(path)[1]
    written = data.read_bytes()
    data.write_bytes(bytes(len(written)))
    with pytest.raises(qt.ValidationError, match="`packed` differs"):
        qt.validate(model, (x,), path)
    data.rename(moved := tmp_path / "moved")
    with pytest.raises(qt.InputError, match=r"keeps its weights in .*\.data, which is missing"):
        qt.open_session(path)
    moved.rename(data).write_bytes(written)

    monkeypatch.undo()
    qt.export(model, (x,), path)
    assert set(tmp_path.iterdir()) == {path, bystander}


def test_a_mismatch_at_other_sizes_fixes_them_and_says_so(model, tmp_path, monkeypatch):
    translate = translation.translate

    def wrong_at_other_sizes(lowered, feed, free):
        """An exporter that writes the example's area into the mean."""
        graph = lowered.module.graph
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mean.dim):
            node.target = lambda x, axes: x.sum(axes) / 36
        lowered.module.recompile()
        return translate(lowered, feed, free)

    monkeypatch.setattr(translation, "translate", wrong_at_other_sizes)
    with pytest.warns(UserWarning) as caught:
        result = qt.export(model, (images(),), tmp_path / "m.onnx")
    assert result.input_shapes == {"image": ["batch", 2, 6, 6]}
    assert "takes image only as [batch, 2, 6, 6]" in result.notes[0]
    assert "differs between onnxruntime and PyTorch for image [1, 2, 7, 7]" in result.notes[1]
    assert set(result.notes) <= {str(warning.message) for warning in caught}


def test_the_ort_target_says_when_it_changes_nothing(tmp_path):
    layers = nn.Sequential(nn.Conv2d(2, 2, 1))
    converted = qt.convert(layers, (images(),), "twn", quantize_all=True)
    with pytest.warns(UserWarning, match="The ort target gains nothing"):
        qt.export(converted, (images(),), tmp_path / "m.onnx", target="ort")


def test_the_float_baseline_is_the_float_model_and_does_not_keep_it_alive(tmp_path):
    original, x = seeded(ConvNet), images()
    converted = qt.convert(original, (x,), "ttq")
    view = float_view(converted.quantization.capture, state_of(converted))
    exporting.export_float(view, {"image": x}, tmp_path / "float.onnx")
    found = qt.open_session(tmp_path / "float.onnx").run(None, {"image": x.numpy()})[0]
    np.testing.assert_allclose(found, original(x).detach(), atol=1e-5)
    weights = StorageWeakRef(converted.get_parameter("first.weight").untyped_storage())
    del converted, view
    gc.collect()
    assert weights.expired()


def test_bad_requests_are_refused_before_any_work(model, tmp_path):
    x, path = (images(),), tmp_path / "m.onnx"
    with pytest.raises(qt.InputError, match="Unknown target 'tflite'"):
        qt.export(model, x, path, target="tflite")
    with pytest.raises(qt.InputError, match="Cannot write"):
        qt.export(model, x, tmp_path / "absent" / "m.onnx")
    with pytest.raises(qt.InputError, match=r"has shape \[2, 3, 6, 6\]"):
        qt.export(model, (torch.zeros(2, 3, 6, 6),), path)
    with pytest.raises(qt.InputError, match="not quantized"):
        qt.export(nn.Linear(2, 2), (torch.zeros(2, 2),), path)
    assert not list(tmp_path.iterdir())
