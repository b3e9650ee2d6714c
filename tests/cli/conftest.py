import json
import signal
import sys
from dataclasses import dataclass

import pytest

from quantize_tool.cli import main
from quantize_tool.support.signals import stop_signals
from tests.trained_models import write_files


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with a trained model.pt, train.npz and test.npz."""
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(folder, monkeypatch, capsys):
    """Run the command in this process, which spares each test the import of torch."""

    def run(line):
        handlers = {number: signal.getsignal(number) for number in stop_signals()}
        monkeypatch.setattr(sys, "argv", ["quantize-tool", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        return Ran(stop.value.code or 0, *capsys.readouterr())

    return run
