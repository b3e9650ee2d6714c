"""Runs that are stopped, and runs in two processes."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from quantize_tool.fitting import synthesis
from quantize_tool.job.job import Job
from quantize_tool.training import loop, tuning
from tests.trained_models import same_state

pytestmark = pytest.mark.slow

LINE = "convert model.pt --data train.npz --val-data test.npz --epochs 3 --seed 4"
#: Runs the command, and sends its own process a signal during the given step.
SIGNALLED = """
import os, sys
from quantize_tool.cli import main
from quantize_tool.training import loop
step, number = map(int, (sys.argv.pop(1), sys.argv.pop(1)))
take_step = loop.Trainer._step
def signalled(self, *args):
    if len(self._history.losses) == step:
        os.kill(os.getpid(), number)
    return take_step(self, *args)
loop.Trainer._step = signalled
main()
"""


def weights(stem):
    return safetensors.torch.load_file(f"{stem}.safetensors")


def test_a_run_stopped_three_ways_ends_like_an_unbroken_one(command, monkeypatch):
    assert "starts afresh" in command(f"{LINE} --resume -o whole.onnx").err
    for step, number, status in [
        (30, signal.SIGINT, 130),
        (100, signal.SIGKILL, -9),
        (170, signal.SIGTERM, 130),
    ]:
        arguments = [str(step), str(int(number)), *LINE.split(), "--resume"]
        done = subprocess.run([sys.executable, "-c", SIGNALLED, *arguments], capture_output=True)
        assert done.returncode == status, done.stderr
        assert not Path("model.ttq.onnx").exists()
    for changed, named in [
        ("--lr 0.1", "--lr was None"),
        ("--label-column 2", "--label-column was None"),
        ("--max-length 9", "--max-length was 128"),
        ("--data test.npz", "checksum of the training data"),
    ]:
        ran = command(f"{LINE} --resume {changed}")
        assert ran.status == 2 and named in ran.err
    steps, take_step = [], loop.Trainer._step
    monkeypatch.setattr(loop.Trainer, "_step", lambda *args: steps.append(None) or take_step(*args))
    monkeypatch.setattr(
        tuning.Calibrator, "calibrate", lambda *args: pytest.fail("calibrated again")
    )
    result = command(f"{LINE} --resume --json").json
    assert len(steps) == result["steps"] - 171
    assert same_state(weights("model.ttq"), weights("whole"))
    assert not Path("model.ttq.state").exists()


def test_synthesis_is_not_repeated_and_a_fresh_start_keeps_the_old_state(command, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(synthesis, "_BUDGET", 1)
    monkeypatch.setattr(Job, "trial_size", lambda *args: 0)
    monkeypatch.setattr(tuning.Calibrator, "calibrate", interrupt)
    assert command("convert model.pt").status == 130
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "synthesise", lambda *args: pytest.fail("synthesised again"))
        assert command("convert model.pt --resume").status == 130
    assert "model.ttq.state.1" in command("convert model.pt --data train.npz").err
    assert Path("model.ttq.state.1/synthetic.state").exists()


#: Runs the command, and records each process's rows and final state.
RECORDED = """
import os, torch
from quantize_tool.cli import main
from quantize_tool.training import loop
rows, forward, run = [], loop._StepLoss.forward, loop.Trainer.train
loop._StepLoss.forward = lambda self, sample: rows.extend(sample.rows) or forward(self, sample)
def recorded(self, saved):
    history = run(self, saved)
    torch.save((rows, self.model.state_dict()), f"rank{os.environ['RANK']}.pt")
    return history
loop.Trainer.train = recorded
main()
"""


def test_two_processes_share_the_rows_and_end_with_one_model(folder):
    Path("recorded.py").write_text(RECORDED)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    line = f"{launch} recorded.py {LINE} --epochs 1 --accumulate 3 --json"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(
        [sys.executable, *line.split()],
        capture_output=True,
        text=True,
        env=environment,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (
        result["steps"] == 13
        and result["quality"]["quantized"] > result["quality"]["float_model"] - 4
    )
    (first_rows, first), (second_rows, second) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert sorted(first_rows + second_rows) == list(range(5000))
    assert same_state(first, second) and same_state(first, weights("model.ttq"))
