import inspect
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import quantize_tool as qt
from quantize_tool.cli import app
from quantize_tool.fitting.calibrator import Calibrator
from quantize_tool.inputs import Split
from quantize_tool.outputs.output_files import OutputFiles
from quantize_tool.schemes.layer_config import LayerConfig
from tests.trained_models import same_state, split, trained


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Heard(qt.Listener):
    def __init__(self):
        self.notes = []

    def note(self, message):
        self.notes.append(message)


class Reached(Exception):
    pass


@pytest.fixture
def until_fitting(monkeypatch):
    """Runs `quantize` up to the fit, and gives the job with the notes so far."""

    def stop(job, *args):
        raise Reached(job)

    def run(*args, **keywords):
        with pytest.raises(Reached) as reached:
            qt.quantize(*args, **keywords, listener=(heard := Heard()))
        return reached.value.args[0], " ".join(heard.notes)

    monkeypatch.setattr("quantize_tool.api.quantize.fit", stop)
    return run


def rows(name, count):
    return tuple(tensor[:count] for tensor in split(name))


def test_every_flag_is_a_keyword_with_the_same_default():
    keywords = inspect.signature(qt.quantize).parameters
    for flag in typer.main.get_command(app).commands["convert"].params:
        if flag.name not in ("source", "as_json"):
            assert f"--{flag.name.replace('_', '-')}" in flag.opts
            assert keywords[flag.name].default == flag.default


@pytest.mark.slow
def test_the_command_and_the_library_write_the_same_bytes(capsys):
    model, (x, y) = nn.Sequential(*trained()).train(), rows("train", 300)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    torch.save(model, "model.pt")
    np.savez("rows.npz", x=x.numpy(), y=y.numpy())
    line = "convert model.pt --data rows.npz --epochs 1 --seed 3 -o command.onnx --json"
    app(line.split(), standalone_mode=False)
    printed = json.loads(capsys.readouterr().out)
    result = qt.quantize(model, (x, y), epochs=1, seed=3, output="library.onnx")
    assert Path(result.files["onnx"]).read_bytes() == Path("command.onnx").read_bytes()
    assert json.loads(json.dumps(result.as_json()))["quality"] == printed["quality"]
    assert result.verdict == printed["verdict"] and str(result).startswith("Verdict: ")
    assert model.training and same_state(model.state_dict(), before)
    logits = qt.open_session("library.onnx").run(None, {"input": x.numpy()})[0]
    torch.testing.assert_close(result.model(x), torch.from_numpy(logits), atol=1e-3, rtol=1e-3)
    assert {path.suffix for path in Path().iterdir()} == {
        *(".pt", ".npz", ".onnx", ".safetensors", ".toml", ".html")
    }


@pytest.mark.slow
def test_the_users_metric_is_taken_over_all_rows_and_their_loss_is_trained_on():
    def macro_f1(outputs, labels):
        return f1_score(labels, outputs.argmax(1), average="macro")

    def loss(outputs, labels):
        gradients.append(outputs.requires_grad)
        return nn.functional.multi_margin_loss(outputs, labels)

    model, (x, y), gradients = trained(), rows("test", 500), []
    result = qt.quantize(
        model, rows("train", 200), eval_data=(x, y), metric=macro_f1, loss=loss, epochs=1
    )
    logits = qt.open_session(result.files["onnx"]).run(None, {"input": x.numpy()})[0]
    quality = result.quality
    assert (quality.measure, quality.data) == ("metric", "`eval_data` rows")
    assert quality.quantized == pytest.approx(macro_f1(logits, y))
    assert quality.float_model == pytest.approx(macro_f1(model.eval()(x), y))
    assert quality.standard_error > 0 and sum(gradients) > len(result.losses) > 0


def test_the_layer_that_rounds_worst_has_most_of_the_error(until_fitting):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    job, _ = until_fitting(model, torch.randn(40, 8))
    plan = {
        name: LayerConfig(scheme)
        for name, scheme in zip("012", ["int8", "binary", "int4"], strict=True)
    }
    errors = Calibrator(job.feeder(job.rows(Split.TRAINING)), job.task, 0).rounding_errors(plan)
    assert errors["1"] > 0.9 * sum(errors.values()) and errors["2"] > errors["0"] > 0
    assert same_state(model.state_dict(), before)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x, y),
        lambda x, y: (x.numpy(), y.numpy()),
        lambda x, y: {"input": x, "labels": y},
        TensorDataset,
        lambda x, y: DataLoader(TensorDataset(x.half(), y), batch_size=8),
        lambda x, y: list(zip(x.split(8), y.split(8), strict=True)),
    ],
)
def test_data_may_be_tensors_a_dataset_or_batches(until_fitting, form):
    torch.manual_seed(0)
    x, y = torch.randn(40, 4).half().float(), torch.randint(3, (40,))
    job, _ = until_fitting(nn.Sequential(nn.Linear(4, 3)), form(x, y))
    batches = list(job.feeder(job.rows(Split.TRAINING)))
    assert torch.equal(torch.cat([batch.feed["input"] for batch in batches]), x)
    assert torch.equal(torch.cat([batch.labels for batch in batches]), y)
    assert job.task.name == "classes"


def test_rows_that_both_choose_and_score_are_pointed_out(until_fitting):
    x, model = torch.randn(90, 4), nn.Sequential(nn.Linear(4, 3))
    np.savez("set.npz", x_train=x[:50].numpy(), x_test=x[50:].numpy())
    _, notes = until_fitting(model, "set.npz", val_data="set.npz", eval_data="set.npz")
    assert "`eval_data` has the same rows as `val_data`" in notes and "as `data`" not in notes
    _, notes = until_fitting(model, x, eval_data=x.flip(0)[:20])
    assert "`eval_data` has the same rows as `data`" in notes


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_drop": -1}, "`max_drop` must be 0 or more"),
        ({"time_limit": "soon"}, "Cannot read time_limit='soon'"),
        ({"task": "segmentation"}, "Correct `task`, or leave it out"),
        ({"plain_rounding": True, "epochs": 1}, "plain_rounding=True does no tuning"),
        ({"metric": 3}, "`metric` is no function"),
        ({"model": "net.py:Net"}, "are for a file, not a module"),
    ],
)
def test_errors_name_keywords(keywords, message):
    with pytest.raises(qt.InputError, match=message) as error:
        qt.quantize(nn.Sequential(nn.Linear(4, 3)), **keywords)
    assert "--" not in str(error.value) and not list(Path().iterdir())


def test_masks_that_do_not_match_their_images_are_refused(until_fitting):
    images, masks = torch.randn(9, 1, 16, 16), torch.randint(3, (9, 12, 12))
    with pytest.raises(qt.InputError, match="masks are 12x12, but the images are 16x16"):
        until_fitting(nn.Sequential(nn.Conv2d(1, 3, 1)), (images, masks))


def test_a_second_run_on_one_output_stops_and_a_killed_run_holds_no_lock(until_fitting):
    program = (
        "import filelock, sys; lock = filelock.FileLock('.a.lock'); lock.acquire(); "
        "print(flush=True); sys.stdin.read()"
    )
    model = nn.Sequential(nn.Linear(4, 3))
    with OutputFiles(Path("a.onnx")).locked(), pytest.raises(qt.InputError, match="Another run"):
        until_fitting(model, output="a.onnx")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(qt.InputError, match=r"Another run is writing a\.onnx"):
            until_fitting(model, output="a.onnx")
        other.kill()
    until_fitting(model, output="a.onnx")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("allocate", "place"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "on this machine"),
        (lambda: np.empty(2**60, "u1"), "on this machine"),
        (lambda: (_ for _ in ()).throw(torch.OutOfMemoryError("CUDA out of memory.")), "GPU"),
    ],
)
def test_running_out_of_memory_is_called_that(monkeypatch, allocate, place):
    def misreported(*args):
        try:
            allocate()
        except Exception as error:
            raise qt.InputError("The file is truncated or damaged.") from error

    monkeypatch.setattr("quantize_tool.job.job.build", misreported)
    with pytest.raises(qt.QuantizeError, match=f"Out of memory.*{place}.*`batch_size`"):
        qt.quantize(nn.Sequential(nn.Linear(4, 3)), plain_rounding=True)


def test_a_half_model_converts_inside_inference_mode_from_an_example_alone():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).half()
    with torch.inference_mode():
        example = (torch.randn(2, 4).half(),)
        result = qt.quantize(model=model, example_inputs=example, plain_rounding=True)
    assert result.verdict == "unmeasured" and "eval_data=" in result.verdict_text
    assert model[0].weight.dtype == torch.half and result.files["onnx"] == "model.ttq.onnx"
