"""What is checked and said about a job's data before any fitting."""

from quantize_tool.api import measuring
from quantize_tool.api.loading import DataRole, Job
from quantize_tool.api.overlap import shares_rows
from quantize_tool.api.task_choice import spread_sample
from quantize_tool.api.user_functions import try_functions
from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.listener import Listener
from quantize_tool.support.seeding import own_randomness
from quantize_tool.training.settings import Settings

#: Enough to tell a float model that works from one that guesses.
_ROWS_AGAINST_CHANCE = 64


def check_job(job: Job, settings: Settings, listener: Listener) -> bool:
    """Returns whether the rows of the final score also shape the model."""
    task, reference = job.scoring_task, job.reference
    if task is not None:
        how = "" if job.sources.task else " (guessed; --task sets it)"
        listener.note(f"The task is {task.name}{how}.")
    scored = next(reversed(job.data), None)

    def sample(role: DataRole | None) -> FeedBatch | None:
        data = job.rows(role) if role else None
        return None if data is None else spread_sample(reference, data, str(role))

    with own_randomness(0):
        if settings.metric or settings.loss:
            try_functions(reference, settings, sample(scored), sample("--data"))
        if task is not None and task.chance() is not None and not settings.metric:
            for role, found in job.data.items():
                batches = list(job.feeder(found.data).draw(_ROWS_AGAINST_CHANCE, 0))
                measuring.warn_if_near_chance(reference, task, batches, role, listener)
    if scored is None:
        return False
    sharing = [
        role
        for role, found in job.data.items()
        if role != scored and shares_rows(reference, job.data[scored].data, found.data)
    ]
    for role in sharing:
        use = "fitted on" if role == "--data" else "chosen by"
        listener.note(
            f"{scored} has the same rows as {role}. The model is {use} them, so its score is "
            "too good. Keep separate rows for the score."
        )
    return bool(sharing)
