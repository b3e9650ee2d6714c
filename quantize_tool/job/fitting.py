"""The middle of `convert`: from a captured float model to a tuned quantized one."""

import hashlib
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from quantize_tool.api.exporting import trial_size
from quantize_tool.graph.architecture import default_batch_size
from quantize_tool.graph.conversion import build
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan
from quantize_tool.inputs.datasets.source import FITTED_TOKENS
from quantize_tool.job.opening import Job
from quantize_tool.run import distributed
from quantize_tool.run.store import Store
from quantize_tool.search.budget import Search
from quantize_tool.search.sizing import Sizer
from quantize_tool.search.widths import Frontier, plan_bytes
from quantize_tool.support.batches import Data, Rows, SubsetRows
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.seeding import own_randomness
from quantize_tool.support.size_limit import SizeLimit
from quantize_tool.training.loop import History
from quantize_tool.training.settings import Settings
from quantize_tool.training.teacher import Teacher
from quantize_tool.training.tuning import Tuner, record_output_ranges, split_off

#: The final export, the float baseline and their measurement, in trial exports.
_CLOSING_COST = 2.5
_TRAINING_ROWS_TO_SCORE = 1000


@dataclass(frozen=True)
class TuningOptions:
    """The flags that say how the model is tuned."""

    settings: Settings
    device: torch.device
    plain_rounding: bool = False
    max_drop: float | None = None
    resume: bool = False
    #: As the user wrote it, such as 3MB or 16x.
    max_size: str | None = None

    def __post_init__(self) -> None:
        if self.max_size is None:
            return
        SizeLimit.parse(self.max_size)
        if self.max_drop is not None:
            raise InputError("--max-size and --max-drop each choose the widths. Give one of them.")
        if self.plain_rounding:
            raise InputError(
                "--max-size measures the model to choose widths, and --plain-rounding never runs "
                "it. Use --epochs 0 for a quick fit."
            )


@dataclass(frozen=True)
class Fitted:
    model: QuantizedModel
    history: History
    #: The best rows to score on when there is no --eval-data, and what they are in words.
    rows: Data | None = None
    rows_name: str = ""
    #: The bytes that the file may take, if a size was asked for.
    allowance: int | None = None
    #: Where widths were chosen: (file bytes, predicted error) of the best plan at each size.
    size_curve: tuple[tuple[int, float], ...] = ()
    #: Likewise: the error in the output that each layer causes alone.
    layer_errors: dict[str, float] = field(default_factory=dict)


def fit(
    job: Job, plan: Plan, tuning: TuningOptions, target: str, store: Store, listener: Listener
) -> Fitted:
    feed = job.captured.signature.feed(job.example)

    def built(chosen: Plan) -> QuantizedModel:
        model = build(job.captured, job.state, chosen, feed)
        model.quantization.metadata = job.metadata
        return model

    model = built(plan)
    if tuning.plain_rounding:
        data = job.rows("--data")
        record_output_ranges(model, [job.example_batch] if data is None else data, 0)
        return Fitted(model, History(), _first_rows(job.whole_rows("--data")), "training rows")
    store.open(_identity(job, plan, tuning, target), tuning.resume, listener)
    started, sizer = time.monotonic(), None
    listener.progress("Trying the export", 0)
    if tuning.max_size is None:
        trial = _trial_export(model, job, target)
    else:
        limit = SizeLimit.parse(tuning.max_size)
        sizer = Sizer(job, plan, limit, lambda found: _trial_export(found, job, target))
    listener.progress("Trying the export", 1)
    closing = _CLOSING_COST * distributed.largest([time.monotonic() - started])[0]
    if tuning.settings.deadline < math.inf:
        closing += _scoring_seconds(job)
    settings = replace(tuning.settings, deadline=tuning.settings.deadline - closing)
    if settings.deadline < time.monotonic():
        raise InputError(
            f"--time-limit leaves no time to tune: exporting and checking this model take about "
            f"{closing:.0f} s on their own. Allow more, or use --plain-rounding."
        )
    model.to(tuning.device)
    data, validation = job.rows("--data"), job.rows("--val-data")
    tuner = Tuner.prepare(
        model, job.loaded.module, data, validation, settings, listener, store, job.task
    )
    if tuning.max_drop is not None and tuner.held_out is None:
        tuner.data, tuner.held_out = split_off(tuner.data, settings.seed)
    rows = _first_rows(tuner.data) if tuner.held_out is None else tuner.held_out
    if validation is None and data is not (whole := job.whole_rows("--data")) and whole:
        # The same seed holds out the same rows.
        rows = _first_rows(whole) if tuner.held_out is None else split_off(whole, settings.seed)[1]
    rows_name = "training rows" if tuner.held_out is None else "held-out training rows"
    if validation is not None or data is None:
        rows_name = "synthetic inputs" if validation is None else "--val-data rows"
    if sizer is None and tuning.max_drop is None:
        history = tuner.tune(model)
        return Fitted(model.cpu(), history, rows, rows_name)
    del model
    if sizer is not None:
        frontier = tuner.frontier(sizer.options)
        plan, rest = sizer.choose(frontier, listener)
        model = built(plan).to(tuning.device)
        history = tuner.tune(model)
        fitted = Fitted(model.cpu(), history, rows, rows_name, sizer.allowance)
        return _with_choice(fitted, frontier, rest)
    if validation is None:
        listener.note(
            f"Without --val-data, --max-drop is judged on {rows_name}"
            + (", which the float model has seen." if data is not None else ".")
        )
    assert rows is not None and tuning.max_drop is not None
    search = Search(tuner, lambda chosen: built(chosen).to(tuning.device), rows, tuning.max_drop)
    found, frontier = search.run(plan)
    fitted = Fitted(found.model.cpu(), found.history, rows, rows_name)
    return _with_choice(fitted, frontier, trial - plan_bytes(job.captured.sites, plan))


def _with_choice(fitted: Fitted, frontier: Frontier, other_bytes: int) -> Fitted:
    curve = tuple((size + other_bytes, error) for size, error in frontier.curve())
    errors = frontier.errors_of(fitted.model.quantization.plan)
    return replace(fitted, size_curve=curve, layer_errors=errors)


def _first_rows(data: Data | None) -> Data | None:
    if not isinstance(data, Rows):
        return data
    return SubsetRows(data, range(0, len(data), -(-len(data) // _TRAINING_ROWS_TO_SCORE)))


def _trial_export(model: QuantizedModel, job: Job, target: str) -> int:
    """So that an unsupported operator costs seconds, not hours. Returns the file's size."""
    model.quantization.metadata = job.metadata
    size = 0 if distributed.rank() else trial_size(model, job.example, target)
    return int(distributed.from_first(size))


def _scoring_seconds(job: Job) -> float:
    """About how long the closing score takes: the float model and the file each see every row."""
    data = job.rows("--eval-data") or job.rows("--val-data")
    if data is None:
        return 0
    reference = job.reference
    feeder, teacher = Feeder(reference, data, default_batch_size(reference)), Teacher(reference)
    with own_randomness(0):
        teacher(feeder.first)  # The first call also allocates memory.
        started, rows = time.monotonic(), 0
        for sample in feeder.draw(2 * feeder.batch_size, 0):
            teacher(sample)
            rows += len(sample)
        return distributed.largest([2 * (time.monotonic() - started) * feeder.row_count / rows])[0]


def _identity(job: Job, plan: Plan, tuning: TuningOptions, target: str) -> dict[str, Any]:
    """Everything that decides the result, under the names by which a user knows it."""
    digest = hashlib.sha256()
    for tensor in job.state.values():
        digest.update(tensor.detach().contiguous().numpy().tobytes())
    settings, sources = tuning.settings, job.sources
    data = {role: job.data.get(role) for role in ("--data", "--val-data")}
    return {
        "the model's checksum": digest.hexdigest()[:16],
        **{f"the checksum of {role}": found and found.fingerprint for role, found in data.items()},
        "the preprocessing": job.metadata["preprocessing"],
        "the input shape": [spec.shape[1:] for spec in job.captured.inputs],
        **{
            f"the scheme of layer {name}": f"{c.scheme}/{c.activations}" for name, c in plan.items()
        },
        "--model-arg": sorted(sources.model_arguments),
        "--label-column": sources.label_column,
        "--text-column": sources.text_column,
        "--max-length": sources.max_length or FITTED_TOKENS,
        "--classes": job.metadata["class_names"],
        "--epochs": settings.epochs,
        "--lr": settings.learning_rate,
        "--batch-size": settings.batch_size,
        "--seed": settings.seed,
        "--precision": settings.precision,
        "--accumulate": settings.accumulate,
        "--max-drop": tuning.max_drop,
        "--max-size": tuning.max_size,
        "--target, which decides a file's size,": tuning.max_size and target,
        "the layers kept": [name for name, config in plan.items() if config.pinned],
        "--task": job.task and job.task.name,
        "--loss": getattr(settings.loss, "__qualname__", None),
        "--metric": getattr(settings.metric, "__qualname__", None),
        "the number of processes": distributed.world_size(),
    }
