"""Measure an exported file against the float model: quality, size and latency."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantize_tool.capture.signature import Feed
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.running import structured
from quantize_tool.runtime.bench_steps import measure_steps
from quantize_tool.runtime.low_memory import can_fold, low_memory_session
from quantize_tool.runtime.reader import load_onnx, uses_kernels
from quantize_tool.runtime.session import create_session
from quantize_tool.runtime.steps import Steps
from quantize_tool.runtime.timing import latencies
from quantize_tool.support.batches import PADDING_MASK, FeedBatch
from quantize_tool.support.errors import QuantizeError, first_line
from quantize_tool.tasks.scoring import Observer, Predict, Score, score
from quantize_tool.tasks.task import Outputs, Task
from quantize_tool.training.teacher import Teacher
from quantize_tool.validation.comparison import run_session

_TIMED_TOKENS = 8


def outputs_of_file(path: Path, reference: QuantizedModel) -> Predict:
    """Runs the file in plain onnxruntime."""
    session = low_memory_session(path, path.parent, fold=can_fold(load_onnx(path)))
    names = reference.quantization.interface.output_names
    return lambda batch: dict(zip(names, run_session(session, batch.feed).values(), strict=True))


def outputs_of_steps(steps: Steps, output: str) -> Predict:
    """Runs files with a cache on whole rows."""

    def predict(batch: FeedBatch) -> Outputs:
        feed = {name: x.numpy() for name, x in batch.feed.items()}
        if (tokens := feed.pop("decoder_input_ids", None)) is not None:
            steps.start(feed)
            return {output: torch.from_numpy(steps.step(tokens))}
        steps.start({})
        return {output: torch.from_numpy(steps.step(feed["input_ids"], feed.get(PADDING_MASK)))}

    return predict


def score_outputs(
    outputs_of: Predict,
    reference: QuantizedModel,
    task: Task,
    samples: Iterable[FeedBatch],
    data: str,
    metric: Callable[[Any, Tensor], Any] | None,
    observers: Sequence[Observer],
) -> Score:
    """A file's outputs against the float model's. `data` names the samples."""
    teacher = Teacher(reference)

    def predict(sample: FeedBatch) -> Outputs:
        try:
            return outputs_of(sample)
        except Exception as error:  # onnxruntime's errors share no base class
            raise QuantizeError(
                f"The file does not run on the {data}: {first_line(error)}"
            ) from error

    def own(outputs: Outputs, labels: Tensor) -> float:
        return float(metric(structured(reference, outputs), labels)) if metric else 0

    return score(
        task, samples, predict, lambda s: teacher(s).outputs, own if metric else None, observers
    )


def try_running(path: Path, feed: Mapping[str, Tensor]) -> None:
    try:
        run_session(create_session(path, threads=1), dict(feed))
    except Exception as error:  # onnxruntime's errors share no base class
        raise QuantizeError(f"{path.name} does not run ({first_line(error)}).") from error


def time_files(path: Path, peers: Mapping[str, Path], reference_feed: Feed) -> dict[str, float]:
    """Milliseconds on one thread. Sessions take turns, so that their ratio is fair."""
    # Unpacking briefly takes three times the weights, so it comes while nothing else is loaded.
    sessions = {
        name: create_session(file, threads=1) for name, file in {"quantized": path, **peers}.items()
    }
    if uses_kernels(load_onnx(path)):
        sessions["kernels"] = create_session(path, threads=1, kernels=True)
    feed = {name: x.numpy() for name, x in reference_feed.items()}
    return {name: 1000 * seconds for name, seconds in latencies(sessions, feed).items()}


def time_tokens(folder: Path) -> dict[str, float]:
    """Milliseconds for each token that a folder's decoder writes, on one thread."""
    speeds = measure_steps([folder], input_shape=(1, _TIMED_TOKENS))
    return {
        "kernels" if speed.kernels else "quantized": 1000 / speed.decoding_tokens_per_second
        for speed in speeds
    }
