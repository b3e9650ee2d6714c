"""A property: wherever a command stops, the user's files stay, and the same command then works."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.cli import main
from quantize_tool.fitting import paused_walks
from quantize_tool.fitting.calibrator import Calibrator

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(os, "fork"), reason="each run is a forked process"),
]
CONVERT = "convert net.pt --data rows.pt --epochs 0 --task classes"
COMMANDS = {
    "convert": f"{CONVERT} -o out/net.onnx",
    "convert to the default name": f"{CONVERT.replace('net.pt', 'out/net.pt')} --scheme twn",
    "convert to C": f"{CONVERT} --target c -o out/net.c",
    "export": "export first.safetensors -o out/net.onnx",
    "save a folder": "convert bert --plain-rounding -o out/net.onnx --save-pretrained out/web",
}
SUFFIXES = [".safetensors", ".recipe.toml", ".html", ".rows.html", ".h", ".state/settings.state"]
STEMS = "net", "net.onnx", "net.c", "net.twn", "net.twn.2"
USERS_FILES = [
    *("".join(parts) for parts in itertools.product(STEMS, SUFFIXES)),
    *("net.twn.onnx", ".net.lock", "net.onnx.0123abcd.data", ".quantize-tool-mine/notes"),
    *("web/config.json", "web/onnx/model.onnx", "web.2/.quantize-tool.json"),
]
CHANGES = "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link"


def run(line, stop_at=None, stop=None):
    """The exit status, and the number of changes made under out/. A signal precedes `stop_at`."""
    if not (child := os.fork()):
        status, count, folder = 1, 0, str(Path("out").absolute())

        def watch(event, arguments):
            nonlocal count
            if event in CHANGES and os.path.abspath(arguments[0]).startswith(folder):  # noqa: PTH100
                count += 1
                if count == stop_at:
                    os.kill(os.getpid(), stop)

        try:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            sys.addaudithook(watch)
            sys.argv = ["quantize-tool", *line.split()]
            sys.stdout = sys.stderr = Path("log").open("w", buffering=1)  # noqa: SIM115
            main()
        except SystemExit as ended:
            status = ended.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            Path("count").write_text(str(count))
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), int(Path("count").read_text())


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def fresh_process():
    """Autograd refuses to run in the fork of a process that has used it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("line", COMMANDS.values(), ids=COMMANDS)
def test_a_stop_at_any_point_costs_no_file_of_the_users(line, fresh_process, tmp_path):
    fresh_process.submit(stop_and_run_again, line, tmp_path).result()


def stop_and_run_again(line, folder):
    os.chdir(folder)
    torch.manual_seed(0)
    for name in USERS_FILES:
        (path := Path("out", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"My own {name}")
    for name in ("net.pt", "out/net.pt"):
        torch.save(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)), name)
    torch.save({"x": torch.randn(40, 8)}, "rows.pt")
    if "bert" in line:
        library = pytest.importorskip("transformers")
        sizes = {"hidden_size": 16, "num_hidden_layers": 0, "num_attention_heads": 2}
        config = library.BertConfig(vocab_size=30, **sizes)
        library.BertForSequenceClassification(config).save_pretrained("bert")
    (temporary := folder / "temporary").mkdir()
    tempfile.tempdir, paused_walks.MEMORY_BYTES = str(temporary), 0
    # This also imports what the forks need. Its report must not start autograd.
    with mock.patch.object(Calibrator, "rounding_errors", return_value={}):
        qt.quantize("net.pt", plain_rounding=True, output="first.onnx", listener=qt.Listener())
    mine = contents()

    status, changes = run(line)
    assert status == 0, Path("log").read_text()
    whole = contents().keys()
    points = random.Random(line)
    # The last changes are those that publish.
    for stop, first in ((signal.SIGKILL, 1), (signal.SIGHUP, 1), (signal.SIGKILL, changes - 8)):
        status, _ = run(line, points.randint(max(first, 1), changes - 2), stop)
        assert status in (0, -stop if stop == signal.SIGKILL else 130)
        assert mine.items() <= contents().items()
    assert run(line + " --resume" * ("--epochs" in line))[0] == 0, Path("log").read_text()
    assert mine.items() <= contents().items()
    left = {path for path in contents().keys() - whole if ".state." not in str(path)}
    assert whole <= contents().keys() and not any(path.stat().st_size for path in left)
    assert not any(path.stat().st_size for path in temporary.rglob("*") if path.is_file())
