import time
from types import SimpleNamespace

import pytest

from quantize_tool.job import fitting

pytestmark = pytest.mark.slow

LINE = "convert model.pt --data train.npz --eval-data test.npz --epochs 0 --json --time-limit"


def test_the_closing_score_counts_towards_the_limit(command, monkeypatch):
    calls = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 100 * len(calls))
    monkeypatch.setattr(fitting, "Teacher", lambda model: calls.append)
    monkeypatch.setattr(fitting, "time", clock)
    # Two models see 1,000 rows, at 100 s for 64: 52 minutes.
    ran = command(f"{LINE} 50m")
    assert ran.status == 2 and "leaves no time to tune" in ran.err
    assert command(f"{LINE} 90m").json["quality"]["rows"] == 1000
