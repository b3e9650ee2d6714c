"""Tokens a second of a model that generates, with and without the kernel library."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantize_tool.runtime.bench_inputs import Feed, choose_shapes, make_feed
from quantize_tool.runtime.reader import load_onnx, read_input_shapes, stored_size, uses_kernels
from quantize_tool.runtime.steps import (
    DECODER_FILE,
    PAST,
    CachedSteps,
    Steps,
    open_step_files,
    step_files,
)
from quantize_tool.runtime.timing import LEAST_TURNS, SPIN_SECONDS
from quantize_tool.support.errors import InputError, first_line
from quantize_tool.support.options import Option

PROMPT_TOKENS = 64


@dataclass(frozen=True)
class StepSpeed:
    """One folder or file, with or without the kernel library. Rates count all rows of the batch."""

    file: str
    kernels: bool
    file_bytes: int
    load_seconds: float
    #: In one row: the prompt's tokens, or the positions that an encoder gives.
    prompt_tokens: int
    #: Until the first logits.
    prompt_tokens_per_second: float
    decoded_tokens: int
    decoding_tokens_per_second: float


@dataclass(frozen=True)
class Trial:
    """A prompt of made-up tokens, and then single ones."""

    #: The encoder's, or empty.
    inputs: Feed
    batch: int
    #: How many tokens the first step has, and how many steps follow it.
    first: int
    later: int

    def seconds(self, steps: Steps) -> tuple[float, float]:
        """Until the first logits, and from then on."""
        start = time.perf_counter()
        steps.start(self.inputs)
        steps.step(np.zeros((self.batch, self.first), np.int64))
        token, middle = np.zeros((self.batch, 1), np.int64), time.perf_counter()
        for _ in range(self.later):
            steps.step(token)
        return middle - start, time.perf_counter() - middle


def generates(path: Path) -> bool:
    """Whether it is a folder, or a file with a cache."""
    return path.is_dir() or any(n.startswith(PAST) for n in read_input_shapes(load_onnx(path)))


def measure_steps(
    paths: Sequence[Path],
    threads: int = 1,
    batch: int = 1,
    input_shape: Sequence[int] | None = None,
    seconds: float = 1.0,
) -> list[StepSpeed]:
    """All take turns, for about `seconds` each. They decode as many tokens as a prompt has."""
    if batch < 1:
        raise InputError(f"The batch size must be 1 or more, not {batch}.")
    if input_shape and len(input_shape) != 2:
        raise InputError(
            f"For a model that generates, give rows and tokens: {Option('input_shape', '1,128')}."
        )
    tokens = input_shape[1] if input_shape else PROMPT_TOKENS
    cases = []
    for path in paths:
        files = _files_of(path)
        trial = _trial(files, batch, tokens)
        for kernels in [False, True][: 1 + uses_kernels(load_onnx(files[0]))]:
            start = time.perf_counter()
            steps = open_step_files(files, threads, kernels)
            facts = str(path), kernels, sum(map(stored_size, files)), time.perf_counter() - start
            cases.append((facts, _prompt_length(path, steps, trial), steps, trial))
    samples: list[list[tuple[float, float]]] = [[] for _ in cases]
    deadline = time.perf_counter() + seconds * len(cases)
    while cases and (len(samples[0]) < LEAST_TURNS or time.perf_counter() < deadline):
        for (*_, steps, trial), times in zip(cases, samples, strict=True):
            time.sleep(SPIN_SECONDS * (threads > 1))
            times.append(trial.seconds(steps))
    results = []
    for (facts, length, *_), times in zip(cases, samples, strict=True):
        prompt, decoding = map(statistics.median, zip(*times, strict=True))
        rates = length, batch * length / prompt, tokens, batch * tokens / decoding
        results.append(StepSpeed(*facts, *rates))
    return results


def _files_of(path: Path) -> list[Path]:
    if path.is_dir():
        return step_files(path)
    if not generates(path):
        raise InputError(f"{path} has no cache, unlike the other models given. Time it apart.")
    return step_files(path.absolute().parents[1]) if path.match(DECODER_FILE) else [path]


def _trial(files: Sequence[Path], batch: int, tokens: int) -> Trial:
    if len(files) == 1:
        return Trial({}, batch, tokens, tokens)
    encoder = load_onnx(files[1])
    known = dict.fromkeys(read_input_shapes(encoder), (batch, tokens))
    shapes = choose_shapes(encoder, str(files[1]), batch, known, None)
    return Trial(make_feed(encoder, shapes), batch, 1, tokens)


def _prompt_length(path: Path, steps: CachedSteps, trial: Trial) -> int:
    """It runs the trial once, which also allocates the memory."""
    try:
        trial.seconds(steps)
    except InputError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(
            f"{path} does not run for {trial.first + trial.later} tokens ({first_line(error)}). "
            f"Give a shorter prompt, as with {Option('input_shape', '1,8')}."
        ) from error
    return int(steps.encoder.run(None, trial.inputs)[0].shape[1]) if steps.encoder else trial.first
