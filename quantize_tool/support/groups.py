"""Rows that belong together, as a query's passages and the windows of a long text do."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Origin:
    """The user's text from which one row of tokens was made."""

    #: The same for the rows of a group, which follow one another.
    group: int
    #: The passage, the context or the text to tag: all of it, even if the row holds a window.
    text: str
    #: The query or the question.
    question: str = ""
    #: For each token, (start, end) of its characters in `text`; -1 for the others, as a
    #: question's. The tokens of a word to tag all have the span of that word.
    spans: NDArray[np.int32] | None = None
    #: Each right answer, where there are labels. It is empty if the text holds none.
    answers: tuple[str, ...] = ()
    #: Whether some questions of the data have no answer, so that giving none is a choice.
    may_lack_answer: bool = False


def runs(groups: Iterable[int]) -> list[range]:
    """The places of each run of equal numbers."""
    sizes = (sum(1 for _ in run) for _, run in itertools.groupby(groups))
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def packed(groups: Iterable[range], size: int) -> list[range]:
    """Neighbouring groups joined up to `size` rows. Only a larger group is cut."""
    batches: list[range] = []
    is_open = False
    for group in groups:
        if is_open and group.stop - batches[-1].start <= size:
            batches[-1] = range(batches[-1].start, group.stop)
        else:
            batches += [group[start : start + size] for start in range(0, len(group), size)]
            is_open = len(group) <= size
    return batches
