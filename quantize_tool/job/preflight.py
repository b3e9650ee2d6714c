"""What is checked and said about a job's data before any fitting."""

import torch

from quantize_tool.graph.running import Runner
from quantize_tool.inputs import Split
from quantize_tool.job.box_check import check_boxes
from quantize_tool.job.class_order import describe_moves, misplaced_classes
from quantize_tool.job.job import Job
from quantize_tool.job.norm_evidence import GROSS_MISFIT, FirstNorm
from quantize_tool.job.overlap import shares_rows
from quantize_tool.job.task_choice import spaced_sample
from quantize_tool.job.user_functions import try_functions
from quantize_tool.support.batches import FeedBatch, SubsetRows
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.classes import Classes
from quantize_tool.tasks.detection import Detection
from quantize_tool.tasks.measures import is_near_chance
from quantize_tool.tasks.scoring import score
from quantize_tool.tasks.task import Task
from quantize_tool.training.settings import Settings

#: Enough to tell a float model that works from one that guesses.
_ROWS_AGAINST_CHANCE = 64
_FEWEST_ROWS, _MOST_TEXTS = 8, 5000


def check_job(job: Job, settings: Settings, listener: Listener) -> None:
    """Stop on data that the float model contradicts, and set `job.shares_rows`."""
    task, reference = job.scoring_task, job.reference
    if task is not None:
        how = "" if job.sources.task else f" (guessed; {Option('task')} sets it)"
        listener.note(f"The task is {task.name}{how}.")
    scored = next(reversed(job.data), None)

    def sample(split: Split | None) -> FeedBatch | None:
        data = job.rows(split) if split else None
        return None if data is None else spaced_sample(reference, data, str(split))

    with own_randomness(0):
        if settings.metric or settings.loss:
            try_functions(reference, settings, sample(scored), sample(Split.TRAINING))
        if isinstance(task, Detection):
            check_boxes(job, task, listener)
        if task is not None:
            _check_class_count(job, task)
            for split in job.data:
                _check_class_order(job, task, split, listener)
                _check_inputs(job, task, split, settings, listener)
    if scored is None:
        return
    _check_whole_texts(job, scored)
    sharing = [
        split
        for split, found in job.data.items()
        if split != scored and shares_rows(reference, job.data[scored].data, found.data)
    ]
    for split in sharing:
        use = "fitted on" if split == Split.TRAINING else "chosen by"
        listener.note(
            f"{scored} has the same rows as {split}. The model is {use} them, so its score is "
            "too good. Keep separate rows for the score."
        )
    job.shares_rows = bool(sharing)


def _check_whole_texts(job: Job, split: Split) -> None:
    """Refuse a length that the file will refuse, now and not after tuning."""
    if (rows := job.data[split].whole) is None or job.data[split].long_rows:
        return
    try:
        for _ in job.feeder(SubsetRows(rows, range(0, len(rows), len(rows) // _MOST_TEXTS + 1))):
            pass
    except InputError as error:
        name = job.sources.data_name(split)
        raise InputError(
            f"{name} does not fit the file. {error} {Option('max_length')} cuts the texts."
        ) from error


def _check_class_count(job: Job, task: Task) -> None:
    if job.sources.classes is None:
        return
    names, classes = job.metadata["class_names"], getattr(task, "classes", None)
    if classes not in (None, len(names)):
        raise InputError(
            f"{Option('classes')} has {len(names)} names, but the model has {classes} classes. "
            "Name each one, in the order of the outputs."
        )


def _check_class_order(job: Job, task: Task, split: Split, listener: Listener) -> None:
    names, is_given = job.data[split].class_names, job.sources.classes is not None
    if not names or not isinstance(task, Classes) or task.has_positions:
        return
    if names == job.loaded.class_names and not is_given:
        return
    if moves := misplaced_classes(task, job.feeder(job.data[split].data)):
        seen, option = describe_moves(moves, names, task.classes)
        doubt = f"On {job.sources.data_name(split)} the float model gives {seen}."
        if not is_given:
            raise InputError(
                f"{doubt} The classes are in another order than the model's. Give its order, "
                f"which seems to be {option}"
            )
        listener.note(f"{doubt} The order given is kept, but a better fit is {option}")


@torch.no_grad()
def _check_inputs(
    job: Job, task: Task, split: Split, settings: Settings, listener: Listener
) -> None:
    """Check inputs of any kind, by the float model's score on them and by its BatchNorm."""
    reference, chance = job.reference, None if isinstance(task, Detection) else task.chance()
    norm = FirstNorm.of(reference, job.loaded.module)
    if chance is None and norm is None:
        return
    batches = list(job.feeder(job.data[split].data).draw(_ROWS_AGAINST_CHANCE, 0))
    is_labelled = task.reads_labels and batches[0].labels is not None and not settings.metric
    if chance is not None and is_labelled:
        outputs = {id(batch): Runner(reference)(batch.feed).outputs for batch in batches}
        found = score(task, batches, lambda b: outputs[id(b)], lambda b: outputs[id(b)]).headline
        if not found.against_float:
            if not is_near_chance(found, chance):
                return
            listener.note(
                f"The float model's {found.measure.name} on {split} is {found.float_model:.1f}, "
                f"near chance ({chance:.1f}). The preprocessing or the order of the classes is "
                f"probably wrong; see {Option('resize')}, {Option('mean')}, {Option('std')} and "
                f"{Option('classes')}."
            )
    is_varied = any(x.min() < x.max() for x in batches[0].feed.values() if x.numel())
    if not (norm and norm.has_counted and is_varied and sum(map(len, batches)) >= _FEWEST_ROWS):
        return
    if norm.misfit(batch.feed for batch in batches) > GROSS_MISFIT:
        raise InputError(
            f"{job.sources.data_name(split)} is on another scale than the rows that the model was "
            "trained on: BatchNorm's statistics are far from it. Scale the values as in training; "
            f"for pixels, {Option('mean')} and {Option('std')} do that."
        )
