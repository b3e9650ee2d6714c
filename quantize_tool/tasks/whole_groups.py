"""Run both models batch by batch, and join the batches that one group of rows was cut into."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL, FeedBatch
from quantize_tool.tasks.task import Outputs, Task

_Predict = Callable[[FeedBatch], Outputs]
#: A batch, with the outputs of the quantized and of the float model.
_Answered = tuple[FeedBatch, tuple[Outputs, Outputs]]


def answered(
    task: Task, batches: Iterable[FeedBatch], student: _Predict, teacher: _Predict
) -> Iterator[_Answered]:
    held: list[_Answered] = []
    for batch in batches:
        group = batch.origins[0].group if task.scores_groups and batch.origins else None
        if held and held[-1][0].origins[-1].group != group:
            yield _joined(held)
            held = []
        if group is None:
            yield batch, (student(batch), teacher(batch))
        else:
            held.append((batch, (student(batch), teacher(batch))))
    if held:
        yield _joined(held)


def _joined(held: Sequence[_Answered]) -> _Answered:
    if len(held) == 1:
        return held[0]
    batches, sides = zip(*held, strict=True)
    labels = [batch.labels for batch in batches if batch.labels is not None]
    whole = FeedBatch(
        _by_name([batch.feed for batch in batches]),
        _padded(labels, IGNORED_LABEL) if labels else None,
        origins=[origin for batch in batches for origin in batch.origins],
    )
    student, teacher = map(_by_name, zip(*sides, strict=True))
    return whole, (student, teacher)


def _by_name(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: _padded([part[name] for part in parts], 0) for name in parts[0]}


def _padded(parts: Sequence[Tensor], fill: int) -> Tensor:
    """The parts one below the other, each filled up to the largest shape."""
    parts = [torch.atleast_1d(part) for part in parts]
    _, *shape = map(max, zip(*(part.shape for part in parts), strict=True))
    whole: Tensor = parts[0].new_full((sum(map(len, parts)), *shape), fill)
    for place, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
        place[tuple(map(slice, part.shape))] = part
    return whole
