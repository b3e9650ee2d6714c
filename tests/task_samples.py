"""Give a task's code outputs that a test has made up."""

import functools

import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.guessing import Hints, choose_task
from quantize_tool.tasks.scoring import score


@functools.cache
def _stand_in(last):
    step = nn.Sigmoid() if last == "sigmoid" else nn.Identity()
    return qt.convert(nn.Sequential(nn.Linear(3, 3), step), (torch.randn(2, 3),)).eval()


def named(outputs):
    return outputs if isinstance(outputs, dict) else {"output": outputs}


def task_for(outputs, labels=None, given=None, last="", **hints):
    """The task of a model that gave these outputs for the input `given`."""
    outputs = named(outputs)
    given = torch.randn(len(next(iter(outputs.values()))), 3) if given is None else given

    def run(feed):
        return {name: y[: len(feed["input"])] for name, y in outputs.items()}

    return choose_task(_stand_in(last), FeedBatch({"input": given}, labels), Hints(**hints), run)


def scored(task, student, teacher, labels=None, given=None, batch_size=7, **feed):
    """The score of two models' outputs, read in batches that do not divide the rows."""
    student, teacher = named(student), named(teacher)
    count = len(next(iter(student.values())))
    feed = {"input": torch.zeros(count, 3) if given is None else given} | feed
    batches = [
        FeedBatch(
            {name: x[rows] for name, x in feed.items()},
            None if labels is None else labels[rows],
            rows.tolist(),
        )
        for rows in torch.arange(count).split(batch_size)
    ]

    def predict(outputs):
        return lambda batch: {name: y[batch.rows] for name, y in outputs.items()}

    return score(task, batches, predict(student), predict(teacher))


def values_of(found):
    return {reading.measure.name: reading.quantized for reading in found.readings}
