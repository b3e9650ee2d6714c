"""Settle a job's task once, and check all its labels against it before any fitting."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from quantize_tool import inputs
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.running import Runner
from quantize_tool.inputs import Split
from quantize_tool.inputs.datasets.labels import LabelledRows
from quantize_tool.job.sources import Sources
from quantize_tool.support.batches import Batch, Data, FeedBatch, Rows
from quantize_tool.support.errors import InputError, is_out_of_memory
from quantize_tool.tasks.guessing import Hints, choose_task
from quantize_tool.tasks.task import Task

_SAMPLE_ROWS, _TRIED_ROWS = 32, 4
#: Token IDs show no words, so these heads' own tasks are guessed only where a reader saw text.
_WITHOUT_TEXT: dict[str | None, str | None] = {"tagging": "classes", "question-answering": None}


@torch.no_grad()
def settle_task(
    reference: QuantizedModel,
    example: Batch,
    data: Mapping[Split, inputs.LoadedData],
    sources: Sources,
    hints: Hints,
) -> tuple[Task, Task] | tuple[None, None]:
    """The task to fit with, and the one to score with. None if no output is floating-point.

    The two differ only in what rows that are kept for the final score have shown. The labels of
    `data` are put into the task's form.
    """
    samples = {
        split: spaced_sample(reference, found.data, sources.data_name(split))
        for split, found in data.items()
    }
    made_up = Feeder(reference, [], 1).sample(example)
    if not any(y.is_floating_point() for y in Runner(reference)(made_up.feed).outputs.values()):
        return None, None

    hints = replace(hints, stated=_WITHOUT_TEXT.get(hints.stated, hints.stated))

    def choose(splits: Sequence[Split]) -> Task:
        split = next((s for s in splits if samples[s].labels is not None), next(iter(splits), None))
        if split is None:
            return choose_task(reference, made_up, hints)
        shown = (data[each].task_hint for each in (split, *splits))
        stated, rows = next(filter(None, shown), hints.stated), data[split].data
        labels = rows.labels if isinstance(rows, LabelledRows) else None
        with _naming(sources.data_name(split)):
            known = replace(hints, stated=stated, all_labels=labels)
            task = choose_task(reference, samples[split], known)
        return replace(task, class_names=data[split].class_names or ())

    task = fitting_task = choose(list(data))
    for_fitting = [split for split in data if split is not Split.EVALUATION]
    if len(for_fitting) < len(data) and all(samples[n].labels is None for n in for_fitting):
        blind = choose(for_fitting)
        is_same = (blind.name, blind.output) == (task.name, task.output)
        fitting_task = blind if is_same else task
    for split, found in data.items():
        name = sources.data_name(split)
        if samples[split].labels is not None and task.reads_labels:
            found.data = _with_targets(found.data, task, name, hints.has_own_labels)
            with _naming(name):
                _try_labels(reference, task, samples[split])
    return fitting_task, task


def spaced_sample(reference: QuantizedModel, data: Data, name: str) -> FeedBatch:
    """Rows from all over the data, as a folder's first ones are all of one class."""
    feeder = Feeder(reference, data, _SAMPLE_ROWS)
    try:
        sample = feeder.first
        if isinstance(data, Rows):
            rows = range(0, len(data), -(-len(data) // feeder.batch_size))
            sample = feeder.sample(data.take(rows), rows)
        Runner(reference)(_first_rows(reference, sample).feed)
    except (InputError, RuntimeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{name} does not fit the model. {str(error).splitlines()[0]}") from error
    return sample


def _first_rows(reference: QuantizedModel, sample: FeedBatch) -> FeedBatch:
    """A smaller batch, where its rows are on the first axis."""
    labels = sample.labels
    is_simple = labels is None or len(labels) == len(sample)
    if not (reference.quantization.interface.is_batch_first and is_simple):
        return sample
    first = slice(_TRIED_ROWS)
    feed = {name: x[first] for name, x in sample.feed.items()}
    labels = None if labels is None else labels[first]
    return FeedBatch(feed, labels, sample.rows[first], origins=sample.origins[first])


def _try_labels(reference: QuantizedModel, task: Task, sample: FeedBatch) -> None:
    sample = _first_rows(reference, sample)
    if (targets := task.targets_of(sample)) is not None:
        outputs = Runner(reference)(sample.feed).outputs
        task.against_labels(task.values(outputs, sample), targets, sample)


def _with_targets(data: Data, task: Task, name: str, stay_as_given: bool) -> Data:
    """The data with labels in the task's form, or as stored for the user's own loss or metric."""
    if isinstance(data, Rows) and data.groups is not None:
        return data  # Its reader has checked every label, and could name the line.

    def convert(labels: Tensor, rows: Sequence[int]) -> Tensor:
        if not isinstance(data, Rows) and task.layout.axis:
            return labels  # A loader lays its labels out like the output, not row by row.
        with _naming(name):
            targets = task.targets(labels, rows)
        is_same_form = targets.ndim == 1 and labels.numel() == len(labels)
        return labels if stay_as_given and not is_same_form else targets

    return inputs.map_labels(data, convert)


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
