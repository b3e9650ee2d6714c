import json
import subprocess
import sys
from pathlib import Path

import onnx
import onnx.parser
import pytest
import typer
from typer.testing import CliRunner

from quantize_tool.cli.bench import bench
from quantize_tool.formats.layers import KERNEL_DOMAIN
from quantize_tool.runtime.bench import measure
from quantize_tool.runtime.bench_inputs import choose_shapes, make_feed
from quantize_tool.runtime.bench_profile import profile
from quantize_tool.runtime.library import find_library
from quantize_tool.support.errors import InputError
from tests.layer_models import random_layer, single_layer_model

TEXT_MODEL = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
    text (int64[rows, length] ids, int64[rows, length] attention_mask) => (int64[rows, length] y)
    { y = Mul(ids, attention_mask) }""")
FIXED_MODEL = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
    fixed (float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }""")


@pytest.fixture
def layer_file(tmp_path):
    """4 million weights, whose 17 MB in float stand out from a session's own memory."""
    model = single_layer_model(random_layer("Conv1d", "ternary", (2048, 2048, 1)), KERNEL_DOMAIN)
    model.graph.node[0].name = "[bold]layer"
    onnx.helper.set_model_props(model, {"quantize_tool.example_shapes": '{"x": [2, 2048, 4]}'})
    onnx.save(model, tmp_path / "layer.onnx")
    return tmp_path / "layer.onnx"


def command(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.slow
def test_json_has_a_result_with_and_without_the_library(layer_file):
    plain, *others = json.loads(command(layer_file, "--batch", 3, "--no-int8", "--json"))["results"]
    assert (plain["kernels"], plain["file_bytes"]) == (False, layer_file.stat().st_size)
    assert plain["input_shapes"] == {"x": [3, 2048, 4]}
    assert plain["layer_seconds"]["[bold]layer"] > 0
    assert [other["kernels"] for other in others] == [True] * bool(find_library())
    if sys.platform == "linux":
        assert plain["peak_memory_bytes"] >= plain["memory_bytes"] > 4 * 2048 * 2048
        assert all(other["peak_memory_bytes"] < plain["peak_memory_bytes"] for other in others)


def test_the_tables_show_any_onnx_file(tmp_path):
    onnx.save(TEXT_MODEL, path := tmp_path / "[red]t.onnx")
    shown = "".join(command(path, "--input-shape", "1,7").split())
    assert "[red]t.onnx" in shown
    assert "ids[1,7]" in shown
    assert "(Mul)" in shown


@pytest.mark.slow
def test_int8_is_made_from_our_file_if_no_float_one_is_given():
    stored = Path(__file__).parents[1] / "fixtures" / "version2"
    found = measure([stored / "model.onnx"], seconds=0.01).int8
    assert found.file == "onnxruntime's int8 (static)"
    assert "(QLinearConv)" in found.layer_seconds
    assert not [step for step in found.layer_seconds if step in ("(Round)", "(Less)")]
    assert "Give the float file" in measure([stored / "model.ort.onnx"], seconds=0.01).int8


@pytest.mark.parametrize("name", ["model.onnx", "model.ort.onnx"])
@pytest.mark.parametrize("kernels", [False, True][: 1 + bool(find_library())])
def test_the_profile_gives_every_product_to_its_layer(name, kernels):
    path = Path(__file__).parents[1] / "fixtures" / "version1" / name
    model = onnx.load(path)
    feed = make_feed(model, {"image": [8, 2, 32, 32], "ids": [8, 50]})
    times = profile(path, feed, 1, kernels, 0)
    assert all(
        times[node.name] > 0 for node in model.graph.node if node.domain and "#" not in node.name
    )
    assert not [step for step in times if "Conv)" in step or "MatMul" in step or "Gemm" in step]


def test_made_up_inputs_are_valid_tokens_and_an_open_mask():
    shapes = choose_shapes(TEXT_MODEL, "m", 3, {"ids": [2, 9], "attention_mask": [2, 9]}, None)
    feed = make_feed(TEXT_MODEL, shapes)
    assert feed["ids"].tolist() == [[0] * 9] * 3
    assert feed["attention_mask"].tolist() == [[1] * 9] * 3


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (TEXT_MODEL, {}, "Give `input_shape`"),
        (TEXT_MODEL, {"input_shape": [1, 2, 3]}, "fits no input"),
        (FIXED_MODEL, {}, "Give batch=2"),
        (FIXED_MODEL, {"batch": 2, "input_shape": [2, 4]}, r"takes x as \[2, 3\]"),
        (FIXED_MODEL, {"batch": 0}, "1 or more"),
        (FIXED_MODEL, {"batch": 2, "threads": 0}, "1 or more"),
    ],
)
def test_bad_requests(model, options, cause, tmp_path):
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=cause):
        measure([tmp_path / "m.onnx"], **options)


def test_sizes_that_are_not_numbers_or_do_not_run(layer_file):
    with pytest.raises(InputError, match="positive sizes"):
        command(layer_file, "--input-shape", "1,three")
    with pytest.raises(InputError, match=r"does not run on x \[1, 5, 5\]"):
        command(layer_file, "--input-shape", "1,5,5")


def test_torch_is_not_imported():
    check = "import sys, quantize_tool.runtime.bench; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
