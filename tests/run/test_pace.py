import math
from types import SimpleNamespace

import pytest

from quantize_tool.run import pace


@pytest.fixture
def paced(monkeypatch):
    """The batches that each of 40 stops walks, of 100, and the time at the end."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pace, "time", clock)

    def run(deadline, per_batch, solving):
        keeper, counts = pace.Pace(40, deadline), [100]
        for stop in range(40):
            counts.append(keeper.affordable(counts[-1]))
            clock.now += per_batch(stop) * counts[-1]
            with keeper.solving():
                clock.now += solving
            keeper.count_step(counts[-1])
        return counts[1:], clock.now

    return run


@pytest.mark.parametrize("deadline", [450, math.inf])
def test_a_fit_with_time_enough_keeps_its_rows(paced, deadline):
    assert paced(deadline, lambda stop: 0.1, 1)[0] == [100] * 40


def test_half_the_time_needed_still_leaves_a_third_of_the_rows(paced):
    counts, ended = paced(220, lambda stop: 0.1, 1)
    assert min(counts) >= 30 and 205 < ended <= 220


def test_one_dear_stop_does_not_starve_the_others(paced):
    counts, ended = paced(600, lambda stop: 0.1 if stop else 2, 1)
    assert min(counts) >= 12 and ended <= 600


def test_rows_are_not_cut_to_make_up_for_slow_solving(paced):
    counts, _ = paced(200, lambda stop: 0.01, 10)
    assert counts[:18] == [100] * 18 and counts[-1] == 1
