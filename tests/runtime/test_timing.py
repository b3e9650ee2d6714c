import itertools
import time
from types import SimpleNamespace

import pytest

from quantize_tool.runtime import timing


def test_sessions_take_turns_and_give_their_median(monkeypatch):
    now, order = [0.0], []

    def session(name, durations):
        def run(outputs, feed):
            order.append(name)
            now[0] += next(durations)

        return SimpleNamespace(run=run)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    with_slow_start_and_outlier = itertools.chain([100, 1, 50], itertools.repeat(1))
    sessions = {
        "a": session("a", with_slow_start_and_outlier),
        "b": session("b", itertools.repeat(2)),
    }
    assert timing.latencies(sessions, {}, seconds=1) == {"a": 1, "b": 2}
    assert order == ["a", "b"] * 4


def test_threads_of_the_last_session_get_time_to_stop_spinning(monkeypatch):
    now, last_run = [0.0], {"a": -1.0, "b": -1.0}

    def sleep(seconds):
        now[0] += seconds

    def run(name, other):
        now[0] += 0.002 if now[0] - last_run[other] < 0.06 else 0.001
        last_run[name] = now[0]

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0], sleep=sleep))
    found = timing.median_times([lambda: run("a", "b"), lambda: run("b", "a")], 1, threads=2)
    assert found == pytest.approx([0.001, 0.001])
