"""Latency of onnxruntime sessions."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from onnxruntime import InferenceSession

_LEAST_TURNS = 3
#: A turn is several calls, so that a small model is timed with its own weights in the cache.
_TURN_SECONDS = 0.02


def latencies(
    sessions: Mapping[str, InferenceSession],
    feed: Mapping[str, NDArray[Any]],
    seconds: float = 1.0,
) -> dict[str, float]:
    """The median seconds of one `run` for each session, over about `seconds` in all.

    The sessions take turns, so a change in the machine's load falls on all of them alike.
    """
    inputs = dict(feed)
    for session in sessions.values():
        session.run(None, inputs)  # The first call allocates memory.
    samples: dict[str, list[float]] = {name: [] for name in sessions}
    deadline, turns = time.perf_counter() + seconds, 0
    while sessions and (turns < _LEAST_TURNS or time.perf_counter() < deadline):
        for name, session in sessions.items():
            samples[name] += _turn(session, inputs, min(_TURN_SECONDS, seconds / 10))
        turns += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def _turn(session: InferenceSession, inputs: dict[str, Any], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return times
