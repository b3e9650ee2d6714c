"""Latency of onnxruntime sessions."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray
from onnxruntime import InferenceSession

LEAST_TURNS = 3
#: A turn is several calls, so that a small model is timed with its own weights in the cache.
_TURN_SECONDS = 0.02
#: A session's threads spin for a while after a run, and would take cores from the next session.
SPIN_SECONDS = 0.1


def latencies(
    sessions: Mapping[str, InferenceSession],
    feed: Mapping[str, NDArray[Any]],
    seconds: float = 1.0,
) -> dict[str, float]:
    """The median seconds of one `run` for each one-thread session, over about `seconds` in all."""
    calls = [partial(session.run, None, dict(feed)) for session in sessions.values()]
    return dict(zip(sessions, median_times(calls, seconds, threads=1), strict=True))


def median_times(
    calls: Sequence[Callable[[], object]], seconds: float, threads: int
) -> list[float]:
    """Each call's median seconds. They take turns, so the machine's load falls on all alike."""
    for call in calls:
        call()  # The first one allocates memory.
    samples: list[list[float]] = [[] for _ in calls]
    deadline, turns = time.perf_counter() + seconds, 0
    while calls and (turns < LEAST_TURNS or time.perf_counter() < deadline):
        for call, times in zip(calls, samples, strict=True):
            if threads > 1:
                time.sleep(SPIN_SECONDS)
                call()  # Wakes this session's threads.
            times += _turn(call, min(_TURN_SECONDS, seconds / 10))
        turns += 1
    return [statistics.median(times) for times in samples]


def _turn(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
