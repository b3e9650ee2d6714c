import itertools
import time
from types import SimpleNamespace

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
